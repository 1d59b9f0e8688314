"""Text in and out of a tokenizer that works as SentencePiece does: one BOS, every space, every marker."""

import json
from datetime import datetime

import pytest

from prefix_ledger.engines import open_tokenizer
from prefix_ledger.engines.tokenizer import stop_at_end
from prefix_ledger.errors import UsageError

pytestmark = pytest.mark.peers

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "[CALL]"]
PIECES = [*SPECIAL, "▁", "▁a", "▁b", *"ab0123456789", "<0xE6>", "<0xB5>", "<0xB7>"]
SEA = ["<0xE6>", "<0xB5>", "<0xB7>"]
TEMPLATE = "{{ bos_token }}{{ strftime_now('%d') }}{{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}"
ASK = [{"role": "user", "content": "a"}]


def ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


@pytest.fixture
def tokenizer(tmp_path):
    import tokenizers as tk

    core = tk.Tokenizer(
        tk.models.BPE({p: n for n, p in enumerate(PIECES)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    core.normalizer = tk.normalizers.Sequence([tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")])
    steps = [
        tk.decoders.Replace("▁", " "),
        tk.decoders.ByteFallback(),
        tk.decoders.Fuse(),
        tk.decoders.Strip(" ", 1, 0),
    ]
    core.decoder = tk.decoders.Sequence(steps)
    core.add_special_tokens(SPECIAL)
    core.post_processor = tk.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.save(str(tmp_path / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({**named, "chat_template": TEMPLATE}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "eos_token_id": 2, "bos_token_id": 1}))
    return open_tokenizer(str(tmp_path))


def test_the_text_is_what_the_model_wrote(tokenizer):
    assert tokenizer.encode("<s>a b") == tokenizer.encode("a b") == ids("<s>", "▁a", "▁b")
    assert tokenizer.eos_ids == set(ids("</s>", "<|end|>"))
    assert tokenizer.decode(ids("▁b", "[CALL]", "a", "<|end|>"), after=ids("<s>", "▁a")) == " b[CALL]a"
    assert tokenizer.decode(ids("▁b"), after=ids("▁a", *SEA)) == " b"
    assert tokenizer.decode(ids(*SEA), after=ids("▁a", *SEA)) == "海"


def test_a_job_of_the_first_release_keeps_its_text(tokenizer):
    tokenizer._follow_first_release()
    assert tokenizer.encode("<s>a") == ids("<s>", "<s>", "▁a")
    assert tokenizer.eos_ids == set(ids("</s>"))
    assert tokenizer.decode(ids("▁b", "[CALL]", "a", "</s>"), after=ids("▁a")) == "ba"


@pytest.mark.parametrize(
    ("generated", "stop", "found"),
    [(["▁b"], " b", True), (["▁b"], "a b", False), (SEA * 3, "海海", True), ([*SEA * 3, "a"], "海a", True)],
)
def test_a_stop_string_is_found_in_the_output_alone(tokenizer, generated, stop, found):
    assert stop_at_end(tokenizer, ids("<s>", "▁a", *generated), len(generated), [stop]) == (stop if found else None)


def test_the_template_gets_its_date_and_arguments_and_may_hide_nothing(tokenizer):
    encoded = tokenizer.encode(ASK, now=datetime(2030, 1, 27), template_arguments={"mood": "b"})
    assert encoded == ids("<s>", "▁", *"27ba")
    calling = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    for prompt, options, cause in [
        (ASK, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "does not show `tools`"),
        ([*ASK, calling, *ASK], {}, "does not show `tool_calls`"),
        (ASK, {"template_arguments": {"chat_template": "{{ 1 }}"}}, "`chat_template` cannot"),
    ]:
        with pytest.raises(UsageError, match=cause):
            tokenizer.encode(prompt, **options)
