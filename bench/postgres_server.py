"""A real PostgreSQL server on loopback, for the benchmark and the tests."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg

_DEBIANS_FOLDERS = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
INITDB = shutil.which("initdb", path=os.pathsep.join([*os.get_exec_path(), *_DEBIANS_FOLDERS]))


class PostgresServer:
    """A server that has the same data and the same `url` each time that it is started."""

    def __init__(self, command: list[str], options: dict[str, Any], url: str) -> None:
        self._command = command
        self._options = options
        self._process: subprocess.Popen[Any] | None = None
        self.url = url

    def start(self) -> None:
        """Return when the server takes connections."""
        assert self._process is None
        self._process = subprocess.Popen(self._command, **self._options)
        _wait_until_ready(self._process, self.url)

    def kill(self) -> None:
        """End the server and its connections at once, with no checkpoint. The next start recovers as from a crash."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def restart(self) -> None:
        self.kill()
        self.start()


@contextmanager
def running_postgres(*, is_durable: bool = False) -> Iterator[str]:
    """Yield the URL of a new, empty server."""
    with postgres_server(is_durable=is_durable) as server:
        yield server.url


@contextmanager
def postgres_server(*, is_durable: bool = False) -> Iterator[PostgresServer]:
    """Yield a new, empty server. Unless it `is_durable`, a commit does not wait for the disk, but outlasts `kill`."""
    assert INITDB is not None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="routed-postgres-") as folder:
        options: dict[str, Any] = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        initdb = [INITDB, "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(initdb, check=True, **options)
        command = [str(Path(INITDB).with_name("postgres")), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        url = f"postgresql://test@127.0.0.1:{port}/postgres"
        server = PostgresServer(command if is_durable else [*command, "-F"], options, url)
        try:
            server.start()
            yield server
        finally:
            server.kill()


def _wait_until_ready(server: subprocess.Popen[Any], url: str) -> None:
    while server.poll() is None:
        try:
            psycopg.connect(url).close()
        except psycopg.OperationalError:
            time.sleep(0.05)
        else:
            return
    raise RuntimeError("PostgreSQL did not start")
