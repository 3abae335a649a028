"""The short form of `python -m tests.support.chain`. It forks and restarts its servers, so it gets its own process."""

import subprocess
import sys

import pytest

from tests.support.databases import needs_postgres
from tests.support.dynamodb_local import needs_dynamodb_local
from tests.support.pgbouncer import needs_pgbouncer

pytestmark = needs_dynamodb_local


@pytest.mark.parametrize(
    ("store", "restarts"),
    [
        ("dynamodb", 1),
        pytest.param("postgresql", 2, marks=needs_postgres),
        pytest.param("pgbouncer", 1, marks=needs_pgbouncer),
    ],
)
def test_each_transfer_happens_once_although_processes_are_killed(store, restarts, pytestconfig):
    options = ["--store", store, "--transfers", "100", "--kills", "25", "--restarts", str(restarts), "--limit", "120"]
    command = [sys.executable, "-m", "tests.support.chain", *options]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"transfers=100 kills=25 restarts={restarts} " in result.stdout
