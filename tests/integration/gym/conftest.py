"""These tests need NeMo Gym, and so Python 3.13. They run only when named, as `make test-gym` names them."""

from pathlib import Path

import pytest

from prefix_ledger import Ledger

_HERE = Path(__file__).parent.resolve()


def pytest_ignore_collect(collection_path, config):
    named = ((config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args)
    return not any(path.is_relative_to(_HERE) for path in named) or None


@pytest.fixture
def ledger(url):
    with Ledger.connect(url, poll_seconds=0.05) as connected:
        yield connected


@pytest.fixture
def run(ledger, tmp_path):
    return ledger.start_or_restore("job", ["gym"], tmp_path / "store", keep=1)


@pytest.fixture
def connect(url, run):
    """Gives the three endpoints of one process, for the launch that is current."""
    from tests.support.services.gym_server import ModelServer

    servers = []

    def opened():
        servers.append(ModelServer.on_the_ledger(url))
        return servers[-1]

    yield opened
    for server in servers:
        server.close()


@pytest.fixture
def server(connect):
    return connect()
