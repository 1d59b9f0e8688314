"""The sampler against stock TRL's, and across a cut."""

import itertools
from collections import Counter

import pytest
import torch

from prefix_ledger import CallRequest, Ledger
from prefix_ledger.errors import EngineFault
from prefix_ledger.integrations.trl.sampler import LiveModel
from prefix_ledger.integrations.trl.turn import Row, Sigterm
from tests.support.trl import tiny

pytestmark = pytest.mark.isolated

PROMPTS = [[5, 6, 7], [8], [9, 10, 11, 12, 13], [5, 6, 7]]
PLACE_MATTERS = {"min_new_tokens": 12, "no_repeat_ngram_size": 2, "exponential_decay_length_penalty": (14, 1.3)}


@pytest.fixture
def sample(url, tmp_path):
    """Gives the calls of some prompts, generated on from these prefixes."""
    numbers = itertools.count()

    def sample(trainer, prompts=PROMPTS, prefixes=(), seed=1):
        backend, names = LiveModel(trainer), [str(next(numbers)) for _ in prompts]
        asked = zip(names, prompts, strict=True)
        calls = shard.calls(CallRequest(name, "c", ids, max_tokens=backend.budget(ids)) for name, ids in asked)
        for call, prefix in zip(calls, prefixes, strict=False):
            call.append(prefix, [0.0] * len(prefix))
        rows = [Row(call, prompt, seed) for call, prompt in zip(calls, prompts, strict=True)]
        backend.generate(rows, lambda: tiny.stock_turn(trainer, prompts), Sigterm(shard))
        return calls

    with Ledger.connect(url) as ledger:
        ledger.start_or_restore("sampling", ["s"], tmp_path / "store")
        shard = ledger.join("sampling", "s")
        yield sample


def ids(calls):
    return [call.ids for call in calls]


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}])
def test_where_one_token_is_left_to_draw_it_is_stock_trls(model, tmp_path, sample, settings):
    trainer = tiny.trainer(model, tmp_path, repetition_penalty=1.5, generation_kwargs=PLACE_MATTERS, **settings)
    assert ids(sample(trainer)) == tiny.stock_turn(trainer, PROMPTS)


def test_it_draws_from_the_models_distribution(model, tmp_path, sample):
    trainer = tiny.trainer(model, tmp_path, top_k=4, temperature=0.3, max_completion_length=1, generation_kwargs={})
    calls = sample(trainer, [[5, 6, 7]] * 2000)
    best = trainer.model(torch.tensor([[5, 6, 7]])).logits[0, -1].topk(4)
    chances = dict(zip(best.indices.tolist(), (best.values / 0.3).softmax(-1).tolist(), strict=True))
    drawn = Counter(call.ids[0] for call in calls)
    assert {token: count / 2000 for token, count in drawn.items()} == pytest.approx(chances, abs=0.035)
    assert torch.tensor(calls[0].logprobs[0]).exp().item() == pytest.approx(chances[calls[0].ids[0]], abs=1e-4)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("cuts", [(8, 8, 8, 8), (11, 3, 8, 0), (9, 1, 11, 10)])
def test_a_cut_changes_no_token(model, tmp_path, sample, cuts, cache):
    settings = {"repetition_penalty": 1.3, "top_p": 0.9, "cache_implementation": cache}
    trainer = tiny.trainer(model, tmp_path, generation_kwargs=PLACE_MATTERS, **settings)
    whole = ids(sample(trainer))
    assert whole[0] != whole[3]
    assert ids(sample(trainer, prefixes=[each[:cut] for each, cut in zip(whole, cuts, strict=True)])) == whole


def test_the_seed_decides_and_the_trainers_generator_is_not_touched(model, tmp_path, sample):
    trainer = tiny.trainer(model, tmp_path)
    trainer.model.train()
    state = torch.get_rng_state()
    first = ids(sample(trainer))
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in trainer.model.modules())
    torch.manual_seed(99)
    assert first == ids(sample(trainer)) != ids(sample(trainer, seed=2))


def test_a_model_that_has_diverged_stores_nothing(model, tmp_path, sample):
    trainer = tiny.trainer(model, tmp_path)
    trainer.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(EngineFault, match="NaN"):
        sample(trainer)
