"""Amazon's DynamoDB Local on loopback. `make dynamodb-local` puts it into the virtual environment."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import boto3
import pytest

from routed.offline import REGION, bare_environment
from routed.outbox.dynamo.items import INDEX, INDEX_KEY, PARTITION_KEY, SHARD, SORT_KEY

JAVA = shutil.which("java")
HOME = Path(sys.prefix, "dynamodb-local")
_JAR, _LIBRARIES = HOME / "DynamoDBLocal.jar", HOME / "DynamoDBLocal_lib"
_LAUNCHER = Path(__file__).with_name("OnLoopback.java")
_LIGHT = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m")
_START_SECONDS = 60

needs_dynamodb_local = pytest.mark.skipif(
    not (JAVA and _JAR.is_file()),
    reason="DynamoDB Local is not installed: run `make dynamodb-local`" if JAVA else "DynamoDB Local needs Java",
)


class DynamoDbLocal:
    """A server whose data is in `folder`. It has the same data and the same `url` each time that it is started."""

    def __init__(self, folder):
        self._folder, self._process = Path(folder), None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        """Return when the server takes calls."""
        assert self._process is None
        if not (self._folder / "OnLoopback.class").exists():
            self._prepare()
        java = [JAVA, *_LIGHT, "-Djava.net.preferIPv4Stack=true", f"-Djava.library.path={_LIBRARIES}"]
        options = ["-port", str(self._port), "-dbPath", ".", "-sharedDb", "-disableTelemetry"]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*java, "-cp", self._class_path, "OnLoopback", *options],
                cwd=self._folder,
                # Version 1.25.1 accepts -disableTelemetry, but obeys only this variable.
                env=bare_environment(self._folder, {"DDB_LOCAL_TELEMETRY": "0"}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        give_up_at = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < give_up_at:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"DynamoDB Local did not start:\n{(self._folder / 'log').read_text()}")

    def kill(self):
        """End the server at once, with SIGKILL. It keeps every write that it has confirmed."""
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def restart(self):
        self.kill()
        self.start()

    def client(self):
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        return boto3.Session(region_name=REGION, **keys).client("dynamodb", endpoint_url=self.url)

    @property
    def _class_path(self):
        return os.pathsep.join(map(str, (self._folder, _JAR, _LIBRARIES / "*")))

    def _prepare(self):
        """Debian's Java runtime has the compiler's module, although it has no `javac` command."""
        javac = [JAVA, *_LIGHT, "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none"]
        jars = os.pathsep.join(map(str, (_JAR, *_LIBRARIES.glob("jetty-*.jar"))))
        subprocess.run([*javac, "-cp", jars, "-d", self._folder, _LAUNCHER], check=True, timeout=_START_SECONDS)
        # With a write-ahead log, each write waits for the disk once instead of several times. The file keeps the mode.
        with closing(sqlite3.connect(self._folder / "shared-local-instance.db")) as database:
            database.execute("PRAGMA journal_mode = WAL")


@contextmanager
def running_dynamodb_local():
    """Yield a new, empty server."""
    with tempfile.TemporaryDirectory(prefix="routed-dynamodb-") as folder:
        server = DynamoDbLocal(folder)
        try:
            server.start()
            yield server
        finally:
            server.kill()


def create_table(dynamodb, name, *keys, **options):
    names = [
        *keys,
        *(key["AttributeName"] for i in options.get("GlobalSecondaryIndexes", ()) for key in i["KeySchema"]),
    ]
    dynamodb.create_table(
        TableName=name,
        KeySchema=_key_schema(*keys),
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in names],
        BillingMode="PAY_PER_REQUEST",
        **options,
    )


def _key_schema(*keys):
    return [{"AttributeName": key, "KeyType": kind} for key, kind in zip(keys, ("HASH", "RANGE"), strict=False)]


def create_outbox_table(dynamodb, name):
    index = {"IndexName": INDEX, "KeySchema": _key_schema(SHARD, INDEX_KEY), "Projection": {"ProjectionType": "ALL"}}
    create_table(dynamodb, name, PARTITION_KEY, SORT_KEY, GlobalSecondaryIndexes=[index])
