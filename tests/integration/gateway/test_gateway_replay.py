"""Which saved answers a restarted command is given, and what its exit does to them."""

import json
import time

import httpx
import pytest

from prefix_ledger import Ledger
from tests.support.engines.stand_in_api import chat_body
from tests.support.engines.stand_in_vllm import CHAT
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

PROTECTED = "SELECT count(*) FROM ledger.protection WHERE state = 'protected'"


def say(gateway, *texts, headers=None, **settings):
    return gateway.ask(CHAT, chat_body(*texts, **settings), **headers or {})["choices"][0]["message"]["content"]


def converse(gateway, turns, result="result", **more):
    texts = ["task"]
    for _ in range(turns):
        texts += [say(gateway, *texts, **more), result]
    return texts


def killed_while_asking(gateway, api, threads, *conversations):
    api.is_stalled, admitted = True, "SELECT count(*) FROM ledger.events WHERE type = 'admit'"
    before = gateway.query(admitted)[0][0]
    for texts in conversations:
        threads.submit(say, gateway, *texts)
    wait_until(lambda: gateway.query(admitted)[0][0] == before + len(conversations))
    gateway.kill()
    api.is_stalled = False


def test_by_default_only_what_cannot_be_a_duplicate_is_given_again(wrapper):
    repeatable = [
        {"temperature": 0},
        {"top_k": 1},
        {"seed": 3},
        {"headers": {"Idempotency-Key": "k"}},
        {"headers": {"X-Prefix-Ledger-Episode": "task-7/epoch-2"}},
    ]
    wrapper.launch()
    sampled, first = [say(wrapper, "q") for _ in range(3)], [say(wrapper, "q", **each) for each in repeatable]
    wrapper.kill()
    wrapper.launch()
    assert "with 5 saved answers" in wrapper.log.read_text()
    assert "Not giving again 3 saved answers" in wrapper.log.read_text()
    others = [say(wrapper, "q"), say(wrapper, "q", headers={"X-Prefix-Ledger-Episode": "task-7/epoch-3"})]
    assert not {*others} & {*sampled, *first}
    assert [say(wrapper, "q", **each) for each in repeatable] == first
    wrapper.kill()

    wrapper.launch("--replay=all")
    assert say(wrapper, "q") == sampled[0]
    wrapper.kill()
    wrapper.launch()  # it still knows what was delivered two launches ago
    assert say(wrapper, "q") not in (*sampled, *others)
    wrapper.kill()
    wrapper.launch("--replay=undelivered")
    assert say(wrapper, "q", temperature=0) not in first
    assert wrapper.query("SELECT * FROM ledger.violations") == []


def test_an_unfinished_conversation_gets_its_earlier_turns_and_a_finished_one_none(wrapper, api, threads):
    wrapper.launch()
    finished, unfinished, also_finished = converse(wrapper, 3), converse(wrapper, 2), converse(wrapper, 3)
    killed_while_asking(wrapper, api, threads, unfinished)
    wrapper.launch()
    assert converse(wrapper, 1) == unfinished[:3]
    wrapper.kill()

    wrapper.launch()
    whole = converse(wrapper, 3)
    assert whole[:5] == unfinished
    assert converse(wrapper, 1)[1] not in finished + also_finished + whole
    wrapper.kill()
    wrapper.launch()
    assert converse(wrapper, 1)[1] not in finished + also_finished + whole


def test_a_turn_that_went_on_in_another_way_is_said_and_is_not_given_a_third_time(wrapper, api, threads):
    wrapper.launch()
    unfinished = converse(wrapper, 2, "took 3 s")
    killed_while_asking(wrapper, api, threads, unfinished)
    wrapper.launch()
    assert converse(wrapper, 3, "took 4 s")[1] == unfinished[1]
    said = wrapper.end(137)
    assert "because turn 2 of a conversation first differs at message 3" in said
    assert "2 saved answers went unclaimed" in said
    assert "took" not in said
    assert converse(wrapper.launch(), 1)[1] != unfinished[1]


@pytest.mark.parametrize("sends_reasoning", [True, False])
def test_a_turn_is_not_taken_for_a_logged_one_that_differs_only_in_its_reasoning(
    wrapper, api, threads, sends_reasoning
):
    said = [{"role": "assistant", "content": "B", "reasoning": each} for each in ("unfinished", "logged")]
    wrapper.launch()
    for message in said:
        api.replies.append((200, {}, [json.dumps({"choices": [{"message": message}]}).encode()]))
        say(wrapper, "task")
    body, api.is_stalled = chat_body("task", "B", "sure?"), True
    body["messages"][1] |= said[0] if sends_reasoning else {}
    threads.submit(wrapper.post, CHAT, body)
    wait_until(lambda: wrapper.query("SELECT FROM ledger.rollouts"))
    wrapper.kill()
    api.is_stalled = False
    again = wrapper.launch().ask(CHAT, chat_body("task"))["choices"][0]["message"]
    assert again.get("reasoning") == ("unfinished" if sends_reasoning else None)


def test_a_chat_that_waits_for_its_first_token_keeps_its_earlier_turns(serve, engine, threads):
    gateway, body = serve("--endpoint", engine.url, starts=False).launch(), {"model": "tiny", "max_tokens": 9}
    first = say(gateway, "task", **body)
    engine.hold_at = 0
    threads.submit(say, gateway, "task", first, "result", **body)
    wait_until(lambda: gateway.query("SELECT FROM ledger.rollouts") and engine.held)
    gateway.kill()
    engine.hold_at = None
    assert say(gateway.launch(), "task", **body) == first
    assert len(say(gateway, "task", first, "result", **body)) > 0


def test_a_stream_that_the_living_command_closed_is_not_given_again(serve, engine):
    gateway, body = serve("--endpoint", engine.url, starts=False).launch(), chat_body("q", model="tiny", max_tokens=30)
    engine.hold_at = 10

    def start_of_a_stream():
        stream, ids = gateway.events(CHAT, body | {"return_token_ids": True}), []
        while len(ids) < 10:
            ids += next(stream)["choices"][0]["token_ids"]
        return stream, tuple(ids[:10])

    starts = set()
    for _ in range(3):
        stream, start = start_of_a_stream()
        stream.close()
        wait_until(lambda: engine.held == 0)
        starts.add(start)
    assert len(starts) == 3
    wait_until(lambda: gateway.query("SELECT FROM ledger.rollouts") == [])

    stream, start = start_of_a_stream()
    stream.close()
    gateway.end(137)  # as when it is killed, which closes its streams too
    gateway.launch("--replay=all")
    stream, again = start_of_a_stream()
    assert again == start

    stream.close()
    wait_until(lambda: engine.held == 0)
    gateway.end(1)  # as when it rejects what it has read
    gateway.launch("--replay=all")
    assert start_of_a_stream()[1] != start


def test_the_last_answer_before_a_failure_is_drawn_afresh_and_that_before_a_kill_is_not(wrapper):
    def three():
        return [say(wrapper, text) for text in "abc"]

    wrapper.launch("--replay=all")
    first = three()
    wrapper.end(137)
    wrapper.launch("--replay=all")
    assert three() == first
    wrapper.end(1)
    wrapper.launch("--replay=all")
    second = three()
    assert (second[:2], second[2] in first) == (first[:2], False)
    wrapper.kill()
    wrapper.launch("--replay=all")
    assert three() == second


def test_exit_0_deletes_nothing_and_the_next_start_is_fresh_unless_it_reopens(wrapper):
    first = say(wrapper.launch(), "q", temperature=0)
    said = wrapper.end(0)
    assert ("then for 7 days (--keep-for)" in said, "The next start is a fresh one" in said) == (True, True)
    assert wrapper.query(PROTECTED) == [(1,)]
    assert say(wrapper.launch("--reopen"), "q", temperature=0) == first
    wrapper.end(0)
    assert say(wrapper.launch(), "q", temperature=0) != first
    assert wrapper.query(PROTECTED) == [(1,)]


def test_exit_0_after_errors_or_with_answers_unclaimed_leaves_the_run_open(wrapper, api):
    wrapper.launch("--replay=all")
    first = [say(wrapper, text) for text in "ab"]
    api.replies.append((429, {}, [b"{}"]))
    assert wrapper.post(CHAT, chat_body("c")).status_code == 429
    assert "because the command was sent errors" in wrapper.end(0)
    assert say(wrapper.launch("--replay=all"), "a") == first[0]
    assert "because answers went unclaimed" in wrapper.end(0)
    assert say(wrapper.launch(), "a") not in first
    assert "--reopen or --replay all" in wrapper.end(0)
    assert say(wrapper.launch("--replay=all"), "b") == first[1]


def test_answers_go_at_the_first_start_of_any_gateway_after_their_time_is_up(serve, api, url):
    gateways = {run: serve("--endpoint", api.url, run=run, starts=False) for run in ("kept", "busy", "over")}
    first = {}
    for run, gateway in gateways.items():
        first[run] = say(gateway.launch(*["--keep-for=1"] * (run == "over")), "old", temperature=0)
        gateway.end(0)
        if run == "busy":
            later = say(gateway.launch("--reopen"), "new", temperature=0)
            gateway.kill()
    ended = time.time()
    with Ledger.connect(url) as ledger:  # as if a week had passed since the first launch's exit
        ledger.attach("busy").admit(f"ended.1.{int(ended)}.0", "gateway")
    wait_until(lambda: time.time() > ended + 2)

    busy = gateways["busy"].launch()
    assert (say(busy, "old", temperature=0) != first["busy"], say(busy, "new", temperature=0)) == (True, later)
    assert "Deleting the answers of run over" in busy.end(137)
    assert busy.query("SELECT DISTINCT state FROM ledger.protection WHERE run = 'over'") == [("deleted",)]
    assert say(gateways["kept"].launch("--reopen"), "old", temperature=0) == first["kept"]


@pytest.mark.parametrize("how", ["error", "timeout"])
def test_a_conversation_that_the_command_gave_up_is_not_taken_for_an_unfinished_one(wrapper, api, how):
    wrapper.launch()
    texts = converse(wrapper, 1)
    if how == "error":
        api.replies.append((500, {}, [b"{}"]))
        assert wrapper.post(CHAT, chat_body(*texts)).status_code == 500
    else:
        api.is_stalled = True
        with pytest.raises(httpx.ReadTimeout):
            wrapper.http.post(CHAT, json=chat_body(*texts), timeout=1)
        api.is_stalled = False
        wait_until(lambda: wrapper.query("SELECT FROM ledger.rollouts WHERE rollout LIKE 'given-up.%'"))
    wrapper.kill()
    wrapper.launch()
    assert say(wrapper, "task") != texts[1]


def test_a_status_past_those_of_signals_is_a_failure(wrapper):
    answers = []
    for _ in range(2):
        wrapper.launch("--replay=all")
        answers.append(say(wrapper, "q"))
        wrapper.end(255)
    assert answers[0] != answers[1]


def test_a_command_that_asked_for_nothing_does_not_close_the_run(wrapper):
    wrapper.launch()
    first = say(wrapper, "q")
    wrapper.kill()
    for _ in range(2):
        wrapper.launch()
        wrapper.end(0)
    wrapper.launch("--replay=all")
    assert say(wrapper, "q") == first


def test_a_header_that_chooses_the_model_is_part_of_the_request(wrapper):
    wrapper.launch()
    old = say(wrapper, "q", temperature=0, headers={"X-Model": "old"})
    wrapper.kill()
    wrapper.launch()
    assert say(wrapper, "q", temperature=0, headers={"X-Model": "new"}) != old
    assert say(wrapper, "q", temperature=0, headers={"X-Model": "old"}) == old


def test_a_server_without_a_card_is_known_by_its_address(wrapper, api):
    def with_no_list(*options):
        return say(wrapper.launch(*options), "q", temperature=0, model="unlisted")

    api.listing = (403, {})
    first = with_no_list()
    wrapper.kill()
    assert with_no_list() == first
    wrapper.kill()
    assert with_no_list("--endpoint", api.url.replace("127.0.0.1", "localhost")) != first
