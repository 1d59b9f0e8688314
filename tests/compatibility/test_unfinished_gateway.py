"""The answers that a release's gateway had saved when it was killed are given, and continued.

0.2.0 made all of the folder `unfinished-gateway`, in the way that `stored.py` does for each later format.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.compatibility.stored import ASKED, UNFINISHED, gateway_on, restore_database
from tests.support.engines.stand_in_api import StandInApi
from tests.support.engines.stand_in_vllm import CHAT, StandInVllm, greedy

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_every_answer_opens_whole(folder, empty_url, tmp_path):
    stored = shutil.copytree(folder, tmp_path / "job")
    restore_database(stored, empty_url)
    answers = json.loads((stored / "answers.json").read_text())
    with StandInVllm() as engine, StandInApi() as api:
        for run, server in {"vllm": engine, "hosted": api}.items():
            with gateway_on(empty_url, stored, run, server) as gateway:
                gateway.launch("--replay=all", "--keep-for=36500d")
                assert [gateway.ask(CHAT, body, **headers) for body, headers in ASKED] == answers[run]
                if server is engine:
                    ids = gateway.ask(CHAT, UNFINISHED)["choices"][0]["token_ids"]
                    assert ids == greedy(engine.prompt_of(UNFINISHED), 30)
        assert (engine.generated, api.requests) == (10, [])
