"""The README's loop, as it is printed, training a real model. It is killed, and restarted with and without a change."""

import logging
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.jobs.puppets import Puppet, Role
from tests.support.readme import LOOP, wait_for_a_flush

pytestmark = pytest.mark.peers

MODEL = "distilbert/distilgpt2"
TOKENS = 3


class Training(Role):
    """REINFORCE on the model's last block. It notes each token and warning in a file, which outlasts a kill."""

    def __init__(self, url, folder):
        os.environ.update(PREFIX_LEDGER_URL=url, PREFIX_LEDGER_HOME=str(folder))
        logging.getLogger("prefix_ledger").addHandler(logging.FileHandler(folder / "warnings"))
        self.url, self.step = url, 0
        self.work = os.open(folder / "work", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
        self.optimiser = torch.optim.AdamW(self.model.transformer.h[-1].requires_grad_().parameters(), lr=1e-4)

    def stream(self, context, max_tokens):
        for position in range(len(context) - 2, TOKENS):
            if [*context[:2], position] == self.dies_before:
                wait_for_a_flush(self.url, position)
                os.kill(os.getpid(), signal.SIGKILL)
            with torch.no_grad():
                logprobs = self.model(torch.tensor([context]), logits_to_keep=1).logits[0, -1].log_softmax(-1)
            token = int(logprobs.exp().multinomial(1))
            os.write(self.work, f"{context[0]} {context[1]} {position}\n".encode())
            context = [*context, token]
            yield [token], [float(logprobs[token])]

    def train(self, outputs, rewards):
        ids, rewards = torch.tensor([each.prompt_ids + each.ids for each in outputs]), torch.tensor(rewards)
        logprobs = self.model(ids).logits[:, 1:-1].log_softmax(-1).gather(-1, ids[:, 2:, None]).sum((1, 2))
        self.optimiser.zero_grad()
        (-self.signs[self.step] * ((rewards - rewards.mean()) * logprobs).mean()).backward()
        self.optimiser.step()
        self.step += 1

    def main(self, signs, dies_before):
        self.signs, self.dies_before = signs, dies_before
        names = {"load_weights": lambda: 0, "train": self.train, "judge": lambda result: sum(result.ids) / 5e4}
        names.update(model=self.model, engine=self, sampling={}, prompts=lambda step: [[step, i] for i in range(8)])
        exec(LOOP, {**names, "STEPS": 10})


def test_unchanged_it_generates_nothing_twice_and_with_another_loss_it_says_where_the_redo_ended(url, tmp_path):
    def launch(signs, dies_before):
        for name in ("work", "warnings"):
            (tmp_path / name).write_text("")
        training = Puppet(Training, url, tmp_path)
        try:
            with pytest.raises(EOFError):
                training.main(signs, dies_before)
        finally:
            training.kill()
        return [tuple(map(int, line.split())) for line in (tmp_path / "work").read_text().splitlines()]

    every_token = [(step, row, position) for step in range(4) for row in range(8) for position in range(TOKENS)]
    first, second = launch([1, 1, 1], [2, 0, 2]), launch([1, 1, 1], [2, 1, 1])
    assert first + second == every_token[: every_token.index((2, 1, 1))]
    assert (tmp_path / "warnings").read_text() == ""

    assert launch([1, -1, -1], [2, 0, 1]) == [(2, 0, 0)]
    assert (
        "ends its redo at weight version 1, because this step gave other weights" in (tmp_path / "warnings").read_text()
    )
