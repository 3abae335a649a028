"""No test reaches the user's cache. None reaches AWS or the user's credentials, except under `make acceptance`."""

import os

import pytest
from hypothesis import settings

from bench.postgres_server import running_postgres
from routed.offline import offline_environment
from tests.acceptance.run import RUN
from tests.support.dynamodb_local import running_dynamodb_local
from tests.support.pgbouncer import running_pgbouncer

if RUN is None:
    _offline = offline_environment()
    os.environ.clear()
    os.environ.update(_offline)
    os.environ["CDK_VALIDATION"] = "false"  # CDK's own linter takes seconds for each app, and tests run cfn-lint.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest_plugins = ["pytester", "tests.acceptance.plugin"]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["ROUTED_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def postgres():
    """The URL of a server on loopback."""
    with running_postgres() as url:
        yield url


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    """The URL of the same server, through a small pool in transaction mode."""
    with running_pgbouncer(postgres) as url:
        yield url


@pytest.fixture(scope="session")
def dynamodb_local():
    """A boto3 client of DynamoDB Local on loopback. Tests share the server, so each names its own tables."""
    with running_dynamodb_local() as server:
        yield server.client()
