"""The README's loop, run as it is printed, and killed."""

import hashlib
import json
import os
import re
import signal
from collections import Counter

from tests.support.jobs.puppets import Puppet, Role
from tests.support.readme import LOOP, wait_for_a_flush

STEPS_BETWEEN_SAVES = int(re.search(r"% (\d+) == 0", LOOP)[1])
TOKENS = 10


class Training(Role):
    """Its tokens and rewards depend on the weights, which are a digest of all that they have learned from."""

    def __init__(self, url, folder):
        os.environ.update(PREFIX_LEDGER_URL=url, PREFIX_LEDGER_HOME=str(folder))
        self.url, self.saved = url, folder / "weights"
        self.work = os.open(folder / "work", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def load_weights(self):
        self.step, self.weights = json.loads(self.saved.read_text()) if self.saved.exists() else (0, 0)
        return self.step

    def save_weights(self, step):
        self.saved.write_text(json.dumps([step, self.weights]))

    def train(self, outputs, rewards):
        learned = repr([self.weights, [(each.ids, each.logprobs) for each in outputs], rewards])
        self.step, self.weights = self.step + 1, int.from_bytes(hashlib.sha256(learned.encode()).digest()[:4])

    def judge(self, result):
        os.write(self.work, f"judge {result.prompt_ids}\n".encode())
        return sum(result.ids) / 7

    def stream(self, context, max_tokens):
        for position in range(len(context) - 2, TOKENS):
            if [*context[:2], position] == self.dies_before:
                wait_for_a_flush(self.url, position)
                os.kill(os.getpid(), signal.SIGKILL)
            os.write(self.work, f"token {context[:2]} {position}\n".encode())
            yield [(self.weights + context[1] + position) % 1000], [-position / 3]

    def main(self, dies_before=None):
        self.dies_before = dies_before
        names = {name: getattr(self, name) for name in ("load_weights", "save_weights", "train", "judge")}
        names.update(
            model=lambda: [self.weights], engine=self, sampling={}, prompts=lambda step: [[step, i] for i in range(8)]
        )
        exec(LOOP, {**names, "STEPS": STEPS_BETWEEN_SAVES + 3})
        return self.weights


def test_killed_in_mid_call_two_steps_past_a_save_it_generates_nothing_again(url, empty_url, cli, tmp_path):
    def launch(url, name, **options):
        (tmp_path / name).mkdir(mode=0o700, exist_ok=True)
        training = Puppet(Training, url, tmp_path / name)
        try:
            return training.main(**options)
        except EOFError:
            return "killed"
        finally:
            training.kill()

    cli("migrate", "--url", empty_url)
    unbroken = launch(empty_url, "unbroken")
    assert launch(url, "killed", dies_before=[STEPS_BETWEEN_SAVES + 2, 7, 5]) == "killed"
    assert launch(url, "killed") == unbroken
    work, unbroken_work = (
        Counter((tmp_path / name / "work").read_text().splitlines()) for name in ("killed", "unbroken")
    )
    assert work == unbroken_work
    assert work.total() == len(work) == (STEPS_BETWEEN_SAVES + 3) * 8 * (TOKENS + 1)
