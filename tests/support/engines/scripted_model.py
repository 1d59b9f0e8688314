"""A real Llama whose weights are set by hand, so that a server's tests know what it will say.

Its one layer adds nothing, so each token depends on the last alone. The chat template's last token picks a script:
a tool call until three have been answered, random words if the last message says "at random", and else the answer.
"""

import itertools
import json

# Each script is a list of tokens, of which no two are alike. The characters outside ASCII take several.
ANSWER = ["<think>", "Let me", " see.", "</think>", "The", " sea", " is ", *(bytes([b]) for b in "海".encode())]
ANSWER += [" and", " ST", "OP", " so", " on", " it", " goes."]
TOOL_CALL = ["I will", " look.", "<tool_call>", '{"name": ', '"weather"', ', "arguments": ', '{"city": ', '"Pa', 'ris"']
TOOL_CALL += ["}}", "</tool_call>"]
# After any other token comes one of these, at random and for ever.
WORDS = [f" w{number}" for number in range(16)]
_SPECIAL = ["<|end|>", "<|answer|>", "<|tools|>"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if 'at random' in messages[-1].content | string %}</think>."
    "{% elif tools and messages | selectattr('role', 'eq', 'tool') | list | length < 3 %}<|tools|>"
    "{% else %}<|answer|>{% endif %}"
)


def write_scripted_model(folder, seed=0, spread=1):
    """`seed` and `spread` decide how likely each of the random words is."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()

    def spelled(piece):
        return "".join(letters[byte] for byte in (piece if isinstance(piece, bytes) else piece.encode()))

    pieces = dict.fromkeys([*letters.values(), *map(spelled, _SPECIAL + ANSWER + TOOL_CALL + WORDS)])
    ids = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])

    width, end = 384, ids["<|end|>"]
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 6}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(ids), eos_token_id=end, bos_token_id=None, **sizes))
    logits = torch.full((len(ids), width), -20.0)  # of the row's token after the column's
    logits[[ids[spelled(word)] for word in WORDS]] = spread * torch.rand(
        len(WORDS), width, generator=torch.Generator().manual_seed(seed)
    )
    for script in (["<|answer|>", *ANSWER, "<|end|>"], ["<|tools|>", *TOOL_CALL, "<|end|>"]):
        for last, following in itertools.pairwise(script):
            logits[ids[spelled(following)], ids[spelled(last)]] = 20.0
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(len(ids), width))
        model.lm_head.weight.copy_(logits / width**0.5)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
