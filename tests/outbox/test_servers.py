"""The servers that other tests rely on are what they claim to be."""

import psycopg

from tests.support.databases import new_database
from tests.support.dynamodb_local import needs_dynamodb_local
from tests.support.pgbouncer import POOL_SIZE, needs_pgbouncer


@needs_dynamodb_local
def test_dynamodb_local_answers(dynamodb_local):
    assert "TableNames" in dynamodb_local.list_tables()


@needs_pgbouncer
def test_clients_of_pgbouncer_share_server_connections(pgbouncer):
    url = new_database(pgbouncer)
    clients = [psycopg.connect(url, autocommit=True) for _ in range(POOL_SIZE + 3)]
    servers = {client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}
    for client in clients:
        client.close()
    assert len(servers) <= POOL_SIZE
