from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.engines.stand_in_api import StandInApi
from tests.support.engines.stand_in_vllm import StandInVllm
from tests.support.services.gateway import Gateway


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def engine(stack):
    return stack.enter_context(StandInVllm())


@pytest.fixture
def api(stack):
    return stack.enter_context(StandInApi())


@pytest.fixture
def serve(url, tmp_path, stack):
    return lambda *options, **more: stack.enter_context(Gateway(url, tmp_path, *options, **more))


@pytest.fixture
def gateway(serve, engine):
    return serve("--endpoint", engine.url)


@pytest.fixture
def wrapper(serve, api):
    """A gateway that has yet to `launch` its command."""
    return serve("--endpoint", api.url, starts=False)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)
