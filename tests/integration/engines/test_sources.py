"""The contract of a source, for each one that needs no trainer, and the loop with a call of the ledger."""

import asyncio

import numpy as np
import pytest

from prefix_ledger import AsyncLedger
from prefix_ledger.engines import EngineSource, Interrupted, Source, Tokens, VllmSource, continue_call, open_engine
from prefix_ledger.errors import EngineUnreachable
from prefix_ledger.gateway.backends import server as gateway_server
from prefix_ledger.gateway.backends import vllm as gateway_vllm
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import GENERATE, Request
from tests.support.engines.llama_server import LlamaServer
from tests.support.engines.source_contract import CallInMemory, Failing, Rig, SourceContract
from tests.support.engines.stand_in_servers import SglangStandIn, VllmStandIn
from tests.support.engines.stand_in_vllm import StandInVllm

PLAIN = {"temperature": 0, "top_k": -1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}


class Counting(Source):
    """It does not stream. Each token is its own place in the context."""

    slice_tokens = 5

    def __init__(self):
        self.asked = []

    async def stream(self, rest):
        self.asked.append(rest)
        ids = list(range(len(rest.ids), len(rest.ids) + rest.max_tokens))
        prompt_arrays = None if rest.prefix else {"experts": np.zeros((len(rest.prompt), 2), "i2")}
        arrays = {"experts": np.array([[token, 1] for token in ids], "i2")}
        more = {"weight_version": len(self.asked), "counts": {"drafted": 2 * len(ids)}}
        yield Tokens(ids, [-1.0] * len(ids), "length", arrays=arrays, prompt_arrays=prompt_arrays, **more)


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


class TestSlices(SourceContract):
    @pytest.fixture
    def rig(self):
        return Rig(Counting(), [1, 2])


class TestSynthetic(SourceContract):
    @pytest.fixture
    def rig(self, runner):
        source = EngineSource(open_engine("synthetic"))
        yield Rig(source, [1, 2], {"temperature": 0.7}, runner.run)
        runner.run(source.close())


@pytest.mark.peers
class TestTransformers(SourceContract):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls):
        with asyncio.Runner() as runner:
            source = EngineSource(open_engine("distilbert/distilgpt2", threads=1, device="cpu"))
            yield Rig(source, [464, 3139], {"temperature": 0.7}, runner.run, tolerance=1e-4)
            runner.run(source.close())


class TestVllm(SourceContract):
    @pytest.fixture
    def rig(self, runner):
        with StandInVllm() as server:
            source = runner.run(VllmSource.connect(server.url))
            yield Rig(source, [1, 2], run=runner.run)
            runner.run(source.close())


class TestTheGatewaysVllm(SourceContract):
    @pytest.fixture
    def rig(self, runner):
        with StandInVllm() as engine:
            server = gateway_server.Server(engine.url)
            draft = Draft("name", Request(GENERATE, {}, {}), True, engine)
            yield Rig(gateway_vllm._Source(server, draft, {}), [1, 2], run=runner.run)
            runner.run(server.close())


@pytest.mark.peers
class TestServedEngines(SourceContract):
    @pytest.fixture(scope="class", params=[VllmStandIn, SglangStandIn, LlamaServer])
    @classmethod
    def rig(cls, request, tmp_path_factory):
        with (
            request.param(tmp_path_factory.mktemp("server")) as server,
            open_engine(server.model, server.url) as engine,
        ):
            source = engine.tokenizer
            yield Rig(source, [201, 202, 203], PLAIN | {"repetition_penalty": 1}, source.connection.run, tolerance=1e-3)


def test_a_call_of_the_ledger_gets_the_arrays_versions_and_counts_of_all_its_slices(url, tmp_path):
    async def launch():
        async with await AsyncLedger.connect(url) as ledger:
            await ledger.start_or_restore("job", ["s"], tmp_path)
            rollout = await (await ledger.join("job", "s")).rollout("r")
            call = await rollout.call("c", [7, 8], {"row": "a", "min_tokens": 6}, max_tokens=12, weight_version=0)
            return await continue_call(call, [7, 8], source, labels=["row"])

    source = Counting()
    result = asyncio.run(launch())
    assert result.ids == result.arrays["experts"][:, 0].tolist() == list(range(2, 14))
    assert result.prompt_arrays["experts"].shape == (2, 2)
    assert (list(map(tuple, result.spans)), result.meta) == ([(0, 5, 1), (5, 10, 2), (10, 12, 3)], {"drafted": 24})
    assert [rest.sampling for rest in source.asked] == [{"min_tokens": least} for least in (6, 1, 0)]


def run_counting(source, budget=20, prefix=(), **sampling):
    call = CallInMemory(budget, sampling)
    call.append(list(prefix), [0.0] * len(prefix))
    return asyncio.run(continue_call(call, [7, 8], source))


def test_no_request_begins_where_the_engine_would_refuse_it():
    source = Counting()
    source.longest_input = 15
    assert len(run_counting(source).ids) == 20
    assert [(len(rest.ids), rest.max_tokens) for rest in source.asked] == [(2, 5), (7, 5), (12, 10)]
    cut_there = run_counting(source, prefix=range(14))
    assert (len(cut_there.ids), cut_there.finish_reason, len(source.asked)) == (14, "length", 3)


@pytest.mark.parametrize("setting", [{"frequency_penalty": 0.5}, {"repetition_penalty": 1.1}, {"unheard_of": 1}])
def test_a_call_that_a_cut_could_change_is_one_request_and_starts_again(setting):
    source = Failing(Counting(), (3, Interrupted("reset")))
    assert run_counting(source, **setting).ids == list(range(2, 22))
    assert [(rest.prefix, rest.max_tokens) for rest in source.asked] == [([], 20)] * 2
    source.continues, source.asked = frozenset(setting), []
    run_counting(source, **setting)
    assert len(source.asked) == 4


def test_an_engine_with_no_room_for_a_token_ends_the_call():
    source = Failing(Counting(), (3, Tokens(finish_reason="length")), (0, Tokens(finish_reason="length")))
    result = run_counting(source)
    assert (len(result.ids), result.finish_reason) == (3, "length")


@pytest.mark.parametrize("how", ["cancelled", "closed"])
def test_a_call_is_not_sealed_because_its_trainer_stops(how):
    async def stop_in_mid_call():
        async with await VllmSource.connect(server.url) as source:
            task = asyncio.create_task(continue_call(call, [1, 2], source))
            while len(call.ids) < 5:
                await asyncio.sleep(0.01)
            await source.close() if how == "closed" else task.cancel()
            with pytest.raises(EngineUnreachable if how == "closed" else asyncio.CancelledError):
                await task

    with StandInVllm() as server:
        server.hold_at, call = 5, CallInMemory(1000, {})
        asyncio.run(stop_in_mid_call())
    assert (len(call.ids), call.done) == (5, False)
