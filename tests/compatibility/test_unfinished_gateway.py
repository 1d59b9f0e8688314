"""The answers that 0.2.0's gateway had saved when it was killed are given, and continued.

That release made all of the folder, by asking `ASKED` of the two stand-ins and then stalling `UNFINISHED` at 20 tokens.
"""

import json
import shutil
from pathlib import Path

from tests.compatibility.stored import restore_database
from tests.support.engines.stand_in_api import StandInApi, chat_body
from tests.support.engines.stand_in_vllm import CHAT, StandInVllm, greedy
from tests.support.services.gateway import Gateway

ASKED = [
    (chat_body("sampled", model="tiny", max_tokens=9), {"Authorization": "Bearer own"}),
    (chat_body("several", model="tiny", max_tokens=9, n=2), {}),
    (chat_body("whole only", model="tiny", max_tokens=9, presence_penalty=1), {}),
    (chat_body("keyed", model="tiny", max_tokens=9), {"Idempotency-Key": "k"}),
]
UNFINISHED = chat_body("cut", model="tiny", max_tokens=30, temperature=0, return_token_ids=True)


def test_every_answer_opens_whole(empty_url, tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "unfinished-gateway", tmp_path / "job")
    restore_database(stored, empty_url)
    answers = json.loads((stored / "answers.json").read_text())
    env = {"PREFIX_LEDGER_STORE_MAP": json.dumps({"/prefixes": str(stored / "store")})}
    with StandInVllm() as engine, StandInApi() as api:
        for run, server in {"vllm": engine, "hosted": api}.items():
            with Gateway(empty_url, stored, "--endpoint", server.url, run=run, env=env, starts=False) as gateway:
                gateway.launch("--replay=all")
                assert [gateway.ask(CHAT, body, **headers) for body, headers in ASKED] == answers[run]
                if server is engine:
                    ids = gateway.ask(CHAT, UNFINISHED)["choices"][0]["token_ids"]
                    assert ids == greedy(engine.prompt_of(UNFINISHED), 30)
        assert (engine.generated, api.requests) == (10, [])
