"""A model that sees, with images in its prompts and in its tools' answers."""

import os
import random

import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import (
    AutoProcessor,
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)
from trl.chat_template_utils import qwen3_vl_chat_template

from tests.integration.trl.test_kills import survives
from tests.support.trl import tiny
from tests.support.trl.launches import Kill

pytestmark = pytest.mark.isolated

SIDE, PATCH, IMAGE = 8, 4, "<|image_pad|>"
OPTIONS = {"max_steps": 3, "learning_rate": 1e-3, "max_tool_calling_iterations": 2, "calls": ["double"]}


@pytest.fixture(scope="module")
def seeing(model, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("seeing"), PreTrainedTokenizerFast.from_pretrained(model)
    tokenizer.add_tokens([IMAGE], special_tokens=True)
    pictures = CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SIDE)
    layout = {"patch_size": PATCH, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = LlavaProcessor(pictures, tokenizer, chat_template=qwen3_vl_chat_template, image_token=IMAGE, **layout)
    processor.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=SIDE, patch_size=PATCH, **sizes),
        text_config=LlamaConfig.from_pretrained(model, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids(IMAGE),
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    LlavaForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def picture(pixels):
    return Image.frombytes("RGB", (SIDE, SIDE), pixels(3 * SIDE * SIDE))


def double(amount: int) -> list:
    """Draws.

    Args:
        amount: What.
    """
    tiny.note("tool")
    return [{"type": "image", "image": picture(random.randbytes)}, {"type": "text", "text": "there"}]


class Screen:
    def reset(self, **_):
        pass

    def double(self, amount: int) -> list:
        """Shows what is never the same.

        Args:
            amount: What.
        """
        return [{"type": "image", "image": picture(os.urandom)}]


def make(model, output_dir, extras, **settings):
    processor = AutoProcessor.from_pretrained(model)
    rows = [
        {"prompt": [{"role": "user", "content": prompt}], "image": picture(random.Random(prompt).randbytes)}
        for prompt in tiny.PROMPTS
    ]
    parts = {"processing_class": processor, "train_dataset": Dataset.from_list(rows), "reward_funcs": [tiny.variety]}
    settings["generation_kwargs"] = {"sequence_bias": tiny.bias(processor.tokenizer, ["double"])}
    settings["generation_kwargs"]["suppress_tokens"] = [processor.image_token_id]
    return tiny.trainer(model, output_dir, extras={**parts, **extras}, **settings)


def test_a_tool_that_answers_with_an_image_is_not_asked_again(new_job, seeing):
    unbroken, job = (new_job(model=seeing, make=make, extras={"tools": [double]}, **OPTIONS) for _ in range(2))
    whole = unbroken.launch()
    assert whole.counts["tool"] > 3
    survives(job, whole, Kill("tool-answer", 0), Kill("append", 1, 5), Kill("learn", 2))


def test_another_image_of_the_same_size_restarts_the_turn_after_it(new_job, seeing):
    job = new_job(model=seeing, make=make, extras={"environment_factory": Screen}, **OPTIONS)
    job.launch(Kill("score", 0))
    job.launch(Kill("learn", 0))
    restarts = job.query("SELECT call, data->>'restart' FROM ledger.events WHERE run = %s AND data ? 'restart'")
    assert any("media" in reason for _, reason in restarts) and all(call != "turn-0" for call, _ in restarts)
