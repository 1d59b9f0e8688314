import re
from types import SimpleNamespace

import pytest

from tests.support.processes import ROOT


class Crash(Exception):
    pass


def test_the_readmes_loop_trains_each_rollout_once_across_a_crash(url, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIX_LEDGER_URL", url)
    loop = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    weights, crashes = {0: []}, [Crash()]

    def launch():
        learned = []

        def load_weights(restored):
            version = restored.weight_version if restored else 0
            learned.extend(weights[version])
            return version

        def save_weights(checkpoint):
            if checkpoint.weight_version == 2 and crashes:
                raise crashes.pop()
            weights[checkpoint.weight_version] = list(learned)

        names = {
            "STORE": tmp_path,
            "STEPS": 3,
            "prompt_ids": [1],
            "sampling": {},
            "engine": SimpleNamespace(stream=lambda context, max_tokens: [([7], [-0.5]), ([8], [-0.25])]),
            "score": lambda result: len(result.ids),
            "train": lambda batch: learned.extend((each.name, each.calls[0].ids) for each in batch),
            "load_weights": load_weights,
            "save_weights": save_weights,
        }
        try:
            exec(loop, names)
        finally:
            names["ledger"].close()

    with pytest.raises(Crash):
        launch()
    launch()
    assert weights[3] == [(f"step{step}.{i}", [7, 8]) for step in range(3) for i in range(8)]
