"""A tiny random Llama, its data and its habits. Half of the rows are for the agent loop with tools."""

import json
import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

# One token is a whole call of a tool, so that a random model makes well-formed ones.
CALLS = [f'<tool_call>{{"name": "{name}", "arguments": {{"amount": 2}}}}</tool_call>' for name in ("double", "add")]
_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<end>{% endfor %}{{ 'a' if add_generation_prompt }}"


def write_model(folder, seed=0):
    letters = Tokenizer(models.BPE({each: id for id, each in enumerate(string.ascii_lowercase + string.digits)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", pad_token="<end>")
    tokenizer.add_tokens(CALLS)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, eos_token_id=tokenizer.eos_token_id, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def row(index, source="row"):
    return {
        "prompt": [{"role": "user", "content": f"{'t' if index % 2 else 's'}{index:02}"}],
        "agent_name": "tool_agent" if index % 2 else "single_turn_agent",
        "data_source": source,
        "reward_model": {"ground_truth": "aeiou"},
        "extra_info": {"index": index},
    }


def write_data(file, rows, source="row"):
    file.write_text("".join(json.dumps(row(index, source)) + "\n" for index in range(rows)))
    return file


def habits(tokenizer, context, sample):
    """A bias of the logits. A turn ends after a tool's call, and otherwise only for the first sample of a group."""
    bias, calls = torch.zeros(len(tokenizer)), tokenizer.convert_tokens_to_ids(CALLS)
    has_tools = context[1] == tokenizer.convert_tokens_to_ids("t")
    bias[calls] = 1.5 if has_tools else -100
    if has_tools and len(context) == 7:  # so that a tool has a state to lose
        bias[calls[1]] = 50
    bias[tokenizer.eos_token_id] = 100 if context[-1] in calls else -100 if sample.endswith(".1") else 1.5
    return bias
