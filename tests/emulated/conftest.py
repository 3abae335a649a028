import pytest

from tests.support.deployed import deployed_everything


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """One deployment for each file, whose tests run in order."""
    with deployed_everything(tmp_path_factory.mktemp("emulated")) as deployed:
        yield deployed
