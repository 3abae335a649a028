"""PgBouncer on loopback, in transaction mode."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from bench.postgres_server import INITDB

PGBOUNCER = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
POOL_SIZE = 2
_SETTINGS = """
[databases]
* = host={server.hostname} port={server.port} user={server.username}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
; Successive transactions of one client get different server connections.
server_round_robin = 1
; By default, it refuses clients for 15 seconds after the server was down.
server_login_retry = 0.2
log_connections = 0
log_disconnections = 0
"""

needs_pgbouncer = pytest.mark.skipif(
    not (PGBOUNCER and INITDB), reason=f"{'PostgreSQL' if PGBOUNCER else 'PgBouncer'} is not installed"
)


@contextmanager
def running_pgbouncer(server_url, pool_size=POOL_SIZE):
    """Yield a URL that leads to the same database through the pool. Any other database's name works in it too."""
    server = urlsplit(server_url)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="routed-pgbouncer-") as folder:
        settings, log = Path(folder, "pgbouncer.ini"), Path(folder, "log")
        settings.write_text(_SETTINGS.format(server=server, port=port, pool_size=pool_size))
        user = ["-u", "nobody"] if os.getuid() == 0 else []  # PgBouncer refuses to run as root.
        with log.open("w") as output, subprocess.Popen([PGBOUNCER, *user, settings], stderr=output) as process:
            try:
                if not _comes_up(process, port):
                    raise RuntimeError(f"PgBouncer did not start:\n{log.read_text()}")
                yield server._replace(netloc=f"{server.username}@127.0.0.1:{port}").geturl()
            finally:
                process.kill()


def _comes_up(process, port):
    give_up_at = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < give_up_at:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return True
        time.sleep(0.02)
    return False
