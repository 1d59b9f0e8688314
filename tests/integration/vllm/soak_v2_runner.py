"""The plug-in on the V2 runner, which GPUs use. It needs Triton's interpreter, which `make test-vllm` fetches."""

import pytest

from tests.support.engines.scripted_model import write_scripted_model
from tests.support.engines.vllm_plugin import OPTIONS, REQUESTS, ask, check_cuts, http, words
from tests.support.engines.vllm_server import Vllm

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with Vllm(write_scripted_model(folder / "tiny"), folder / "log", *OPTIONS, plugin=True, v2=True) as server:
        yield server.url


def test_a_seed_resumes_exactly_at_every_token(vllm):
    assert http.get(f"{vllm}/v1/prefix-ledger").json() == {"protocol": 1, "seed": True}
    drawn = {"temperature": 1, "frequency_penalty": 0.5, "max_tokens": 6, "stream": True}
    assert check_cuts(vllm, *words(seed=7, **drawn)).ids != ask(vllm, *words(seed=8, **drawn)).ids


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_that_is_cut_goes_on_as_vllms_own(vllm, name):
    route, body = REQUESTS[name]
    check_cuts(vllm, route, body | {"stream": True}, step=5)


def test_a_thinking_budget_counts_the_saved_tokens(vllm):
    route, body = REQUESTS["thinking_budget"]
    check_cuts(vllm, route, body | {"max_tokens": 4})
