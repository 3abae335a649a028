from contextlib import closing, contextmanager

import pytest

from bench.nats_server import NatsServer
from tests.support.systems import OnNats


@contextmanager
def on_nats(folder):
    (server := NatsServer(folder / "nats")).start()
    try:
        with closing(OnNats(folder, server)) as system:
            yield system
    finally:
        server.kill()


@pytest.fixture
def nats(tmp_path):
    with on_nats(tmp_path) as system:
        yield system
