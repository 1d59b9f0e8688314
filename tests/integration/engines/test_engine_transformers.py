import shutil
from dataclasses import replace

import pytest

from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.engines import Request, noise_seed, open_engine, open_tokenizer
from prefix_ledger.engines.noise import penalised, truncated
from tests.support.jobs.engine_loop import assert_continues, drive, resumed, run

pytestmark = pytest.mark.peers

GPT2 = "distilbert/distilgpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Hello", "The capital of France is", "A ledger is a book in which a merchant writes down every"]
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 50257, "initializer_range": 0.3, "eos_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
ARCHITECTURES = {
    "mistral": {**HEADS, "sliding_window": 4},
    "lfm2": {**HEADS, "layer_types": ["conv", "full_attention"]},
    "bloom": {"n_head": 4},
    "mamba": {},
}


@pytest.fixture(scope="module")
def engine():
    with open_engine(GPT2, capacity=4, threads=1, device="cpu") as engine:
        yield engine


def requests_for(engine, tokens, temperature=0.0):
    return [
        Request(text, engine.tokenizer.encode(text), [], tokens + n, temperature, noise_seed(3, text))
        for n, text in enumerate(PROMPTS)
    ]


def assert_equals_generate(model, requests, results):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for request in requests:
        own = network.generate(
            torch.tensor([request.prompt]),
            do_sample=False,
            max_new_tokens=request.remaining,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = own.sequences[0, len(request.prompt) :].tolist()
        logprobs = [logits[0].log_softmax(-1)[token].item() for logits, token in zip(own.logits, ids, strict=True)]
        assert results[request.key].ids == ids
        assert results[request.key].logprobs == pytest.approx(logprobs, abs=1e-4)


def save_tiny_model(folder, architecture, seed=0, head=True):
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **TINY, **ARCHITECTURES[architecture])
    (AutoModelForCausalLM if head else AutoModel).from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)


def test_greedy_in_a_changing_batch_equals_transformers_own_generate(engine):
    requests = requests_for(engine, 10)
    assert_equals_generate(GPT2, requests, drive(engine, requests, joining=1))


def test_a_sampled_call_resumed_from_any_prefix_in_any_batch_is_the_same(engine):
    *others, request = requests_for(engine, 7, temperature=0.9)
    whole = run(engine, request)
    cuts = [3, 8, 0, 5, 9, 1, 7, 2, 6, 4]
    results = drive(engine, others + [resumed(request, whole, cut) for cut in cuts], joining=2)
    for cut in cuts:
        assert_continues(results[f"{request.key}@{cut}"], whole, cut, tolerance=1e-4)
    assert run(engine, replace(request, seed=1, remaining=4)).ids != whole.ids[:4]


def test_rows_join_and_leave_without_any_token_being_read_twice(engine):
    shapes = []
    embeddings = engine._decoder.model.get_input_embeddings()
    requests = requests_for(engine, 4)
    with embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        drive(engine, requests, joining=1)
    assert sum(shape.numel() for shape in shapes) == sum(len(r.prompt) + r.remaining - 1 for r in requests)
    assert (3, 1) in shapes


def test_cancelling_the_longest_row_leaves_the_others_as_they_were(engine):
    short, _, long = requests_for(engine, 4)
    whole = run(engine, short)
    engine.add(long)
    engine.add(short)
    engine.step()
    engine.cancel(long.key)
    assert [output.ids[0] for _ in range(3) for output in engine.step()] == whole.ids[1:]


def test_a_row_that_is_not_a_number_fails_alone(engine):
    def spoil_second_row(_module, _inputs, logits):
        logits[1] = float("nan")

    first, second, third = requests = requests_for(engine, 4)
    whole = drive(engine, requests)
    for request in requests:
        engine.add(request)
    outputs = engine.step()
    with engine._decoder.model.get_output_embeddings().register_forward_hook(spoil_second_row):
        outputs += engine.step()
    with pytest.raises(LedgerError, match="NaN") as caught:
        engine.step()
    assert (caught.value.details["request"], engine.active) == (second.key, 2)
    while engine.active:
        outputs += engine.step()
    for request in (first, third):
        assert [output.ids[0] for output in outputs if output.key == request.key] == whole[request.key].ids


SHAPING = {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3}


@pytest.mark.parametrize("settings", [*({name: value} for name, value in SHAPING.items()), SHAPING], ids=str)
def test_settings_shape_the_scores_as_transformers_own_processors_do(settings):
    import torch
    import transformers as hf

    logits, context = torch.randn(1, 500, generator=torch.Generator().manual_seed(0)) * 3, list(range(0, 500, 3))
    request = Request("r", context, [], 1, 0.7, **settings)
    theirs = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(request.repetition_penalty),
            hf.TemperatureLogitsWarper(0.7),
            hf.TopKLogitsWarper(request.top_k or 500),
            hf.TopPLogitsWarper(request.top_p),
            hf.MinPLogitsWarper(request.min_p),
        ]
    )(torch.tensor([context]), logits.clone())
    ours = penalised(logits[0].numpy(), context, request.repetition_penalty)
    ours = truncated(ours, 0.7, request.top_k, request.top_p, request.min_p)
    assert ours / 0.7 == pytest.approx(theirs[0].numpy(), rel=1e-5)


def test_settings_and_stop_strings_continue_exactly_across_any_cut(engine):
    plain = requests_for(engine, 6, temperature=0.9)[1]
    request = replace(plain, **SHAPING)
    unstopped = run(engine, request)
    assert unstopped.ids != run(engine, plain).ids
    stop = engine.tokenizer.decode(unstopped.ids[2:5])[1:]
    request = replace(request, stop=["never", stop])
    whole = run(engine, request)
    assert (whole.ids, whole.finish_reason, whole.stop_reason) == (unstopped.ids[:5], "stop", stop)
    for cut, rest in enumerate(drive(engine, [resumed(request, whole, cut) for cut in range(6)]).values()):
        assert_continues(rest, whole, cut, tolerance=1e-4)


def test_a_loaded_model_is_used_in_place_and_left_as_it_was(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = save_tiny_model(tmp_path, "mistral")
    network = AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.9).train()
    network.activation_checkpointing_enable()
    with open_engine(network, tokenizer=AutoTokenizer.from_pretrained(folder)) as engine:
        requests = requests_for(engine, 4)
        before = drive(engine, requests)
        assert_equals_generate(folder, requests, before)
        assert all(module.training for module in network.modules())
        network.lm_head.weight.data.neg_()
        assert drive(engine, requests) != before


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sliding_windows_and_other_kinds_of_state_equal_generate_too(tmp_path, architecture):
    folder = save_tiny_model(tmp_path, architecture)
    with open_engine(folder, threads=1, device="cpu") as engine:
        requests = requests_for(engine, 8)
        assert_equals_generate(folder, requests, drive(engine, requests, joining=1))


def test_a_chat_model_answers_and_stops_and_loads_quietly(capfd):
    with open_engine(CHAT, threads=1, device="cpu") as engine:
        assert capfd.readouterr() == ("", "")
        prompt = engine.tokenizer.encode([{"role": "user", "content": "What is the capital of France?"}])
        result = run(engine, Request("chat", prompt, [], 16))
        assert engine.tokenizer.decode(result.ids) == "The capital of France is Paris."
        assert (result.finish_reason, result.stop_reason, result.ids[-1]) == ("stop", 2, 2)


def test_what_the_model_cannot_take_is_refused(engine):
    with pytest.raises(UsageError, match="no chat template"):
        engine.tokenizer.encode([{"role": "user", "content": "Hello"}])
    with pytest.raises(UsageError, match="context of 1024"):
        engine.tokenizer.encode(" word" * 1024)
    with pytest.raises(UsageError, match="vocabulary"):
        engine.add(Request("r", [50257], [], 1))
    assert engine.active == 0


def test_a_folder_is_known_by_its_weights_and_not_by_its_path(tmp_path):
    identity = open_tokenizer(save_tiny_model(tmp_path / "a", "mistral")).identity
    assert open_tokenizer(str(shutil.copytree(tmp_path / "a", tmp_path / "b"))).identity == identity
    assert open_tokenizer(save_tiny_model(tmp_path / "a", "mistral", seed=1)).identity != identity


def test_a_hub_model_is_known_by_its_commit(engine):
    name, commit = engine.identity.split("@")
    assert (name, len(commit)) == (f"transformers:{GPT2}", 40)


def test_an_incomplete_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Cannot load"):
        open_engine(str(tmp_path))
    with pytest.raises(UsageError, match="lacks 1 weights"):
        open_engine(save_tiny_model(tmp_path, "mistral", head=False))
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UsageError, match="tokenizer"):
        open_tokenizer(str(tmp_path))


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="custom code"):
        open_engine(str(tmp_path))
    assert not (tmp_path / "ran").exists()
