"""The keys, rows and timers that a release has stored work in this version."""

import json
import os
import subprocess
import sys
from uuid import uuid4

import pytest

from tests.support.databases import needs_postgres, new_database
from tests.support.dynamodb_local import create_outbox_table, create_table, needs_dynamodb_local
from tests.support.projects import ROOT
from tests.support.releases import FORMATS, released

pytestmark = needs_dynamodb_local
HOUR = 3600
BEFORE = [
    {"id": "by id", "to": "plain"},
    {"id": "by key", "to": "plain", "key": "ByKey"},
    {"id": "first", "to": "fifo"},
    {"id": "second", "to": "fifo"},
    {"id": "unnamed", "to": "fifo", "delay": HOUR},
    *({"id": name, "to": "fifo", "delay": 2 * HOUR, "name": name} for name in ("kept", "cancelled", "replaced")),
]
AFTER = [
    *BEFORE,
    {"id": "third", "to": "fifo"},
    {"id": "cancel", "to": "fifo", "cancel": "cancelled"},
    {"id": "miss", "to": "other key", "cancel": "kept"},
    {"id": "replacement", "to": "fifo", "delay": 3 * HOUR, "name": "replaced"},
    {"sweep_after": 60},
    {"sweep_after": 4 * HOUR},
]


@pytest.mark.parametrize("store", ["DynamoDB", pytest.param("PostgreSQL", marks=needs_postgres)])
def test_keys_rows_and_timers_outlast_an_upgrade(store, dynamodb_local, request, tmp_path):
    released(FORMATS[3], tmp_path, "anywhere")
    database = new_database(request.getfixturevalue("postgres")) if store == "PostgreSQL" else None
    settings = {"database": database, "keys": uuid4().hex, "rows": uuid4().hex}
    create_table(dynamodb_local, settings["keys"], "id")
    create_outbox_table(dynamodb_local, settings["rows"])

    def run(root, steps):
        command = [sys.executable, "-P", ROOT / "tests/support/outbox_release.py", *map(json.dumps, (settings, steps))]
        environment = {"PYTHONPATH": str(root / "constructs"), "AWS_ENDPOINT_URL": dynamodb_local.meta.endpoint_url}
        result = json.loads(subprocess.check_output(command, env=os.environ | environment))
        assert result["package"].startswith(str(root))
        return result["ran"], result["sent"]

    assert run(tmp_path, BEFORE) == ([step["id"] for step in BEFORE], [])
    ran, sent = run(ROOT, AFTER)
    assert ran == ["third", "cancel", "miss", "replacement"]
    assert sorted(name for name in sent if name.startswith("by ")) == ["by id", "by key"]
    in_order = [name for name in sent if not name.startswith("by ")]
    assert in_order == ["first", "second", "third", "unnamed", "kept", "replacement"]
