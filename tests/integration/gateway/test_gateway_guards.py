"""Who may ask, how much, and what is never stored."""

import re
import socket

from prefix_ledger import Ledger
from prefix_ledger.postgres import schema
from tests.support.engines.stand_in_vllm import CHAT, COMPLETIONS, GENERATE
from tests.support.processes import wait_until
from tests.support.services.gateway import Gateway, joined
from tests.support.services.servers import own_server

BODY = {"prompt": "Once", "max_tokens": 30}
TOKEN = {"PREFIX_LEDGER_SERVE_TOKEN": "gateway-secret"}


def test_wrong_options_are_refused_before_anything_starts(cli, url, sql, tmp_path):
    for options, cause in [
        (["--model=synthetic", "--host=0.0.0.0"], "PREFIX_LEDGER_SERVE_TOKEN"),
        ([], "--endpoint"),
        (["--endpoint=localhost:8000"], "must be a URL"),
        (["--model=synthetic", "--keep-for=0"], "--keep-for"),
        (["--model=synthetic", "--fresh", "--reopen"], "only one"),
    ]:
        result = cli("serve", "--run=job", "--port=0", *options)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert sql.execute("SELECT FROM ledger.events").fetchall() == []
    with Ledger.connect(url) as ledger:
        run = ledger.start_or_restore("trainer", ["a"], tmp_path)
        assert "not made by `serve`" in cli("serve", "--run=trainer", "--model=synthetic", "--", "true").stderr
        run.finish()


def test_a_token_guards_every_route_but_health_and_stays_here(serve, engine):
    gateway = serve("--endpoint", engine.url, env=TOKEN)
    assert gateway.http.get("/health").status_code == 200
    for path in (COMPLETIONS, "/ledger/restart", "/metrics", "/pause"):
        assert gateway.post(path, BODY, Authorization="Bearer wrong").status_code == 401
    gateway.ask(COMPLETIONS, BODY, Authorization="Bearer gateway-secret")
    gateway.ask(COMPLETIONS, BODY, Authorization="Bearer own", X_Prefix_Ledger_Token="gateway-secret")
    gateway.ask(COMPLETIONS, BODY, X_Api_Key="gateway-secret")
    assert [headers.get("Authorization") for *_, headers in engine.requests] == [None, "Bearer own", None]
    assert "gateway-secret" not in repr(engine.requests)


def test_no_key_or_text_reaches_an_event_or_a_log(gateway, engine, tmp_path):
    engine.keys = {"canary-key"}
    body = {"messages": [{"role": "user", "content": "canary-prompt"}], "stop": ["canary-stop"], "user": "canary-user"}
    assert gateway.post(CHAT, body, Authorization="Bearer canary-wrong").status_code == 401
    engine.faults.extend([("error", 3), 500])
    gateway.ask(
        CHAT, body, Authorization="Bearer canary-key", Idempotency_Key="canary-id", X_Prefix_Ledger_Episode="canary"
    )
    engine.faults.append(400)
    refused = gateway.post(CHAT, body, Authorization="Bearer canary-key")
    assert (refused.status_code, "canary-prompt" in refused.json()["error"]["message"]) == (400, True)
    events = repr(gateway.query("SELECT * FROM ledger.events"))
    assert "canary" not in events + gateway.log.read_text() + gateway.http.get("/metrics").text
    gateway.kill()  # or its collector could delete a file between the listing and the read
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())
    # The store has a request's body, for `rollouts`, and none of its headers.
    assert set(re.findall(rb"canary(?:-[a-z]+)?", stored)) == {b"canary-prompt", b"canary-stop", b"canary-user"}


def test_a_bad_request_gets_openais_error_and_leaves_nothing(gateway, engine):
    bodies = [b"{", b"[]", b"\xff", b'{"n": 0}', b'{"n": 9999}', b'{"max_tokens": "x"}', b'{"stream_options": 1}']
    for route, body in [
        *((CHAT, body) for body in bodies),
        (GENERATE, b"{}"),
        (CHAT, b'{"a":' + b"[" * 999 + b"]" * 999 + b"}"),
    ]:
        response = gateway.http.post(route, content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error"), body
    assert gateway.post(COMPLETIONS, BODY, Origin="https://example.org").status_code == 403
    for headers, extra in [({}, {}), ({"Idempotency_Key": "k"}, {}), ({}, {"presence_penalty": 1})]:
        engine.faults.append(400)
        assert gateway.post(COMPLETIONS, BODY | extra, **headers).status_code == 400
    assert gateway.query("SELECT FROM ledger.rollouts") == []
    gateway.ask(COMPLETIONS, {**BODY, "prompt": "mended"}, Idempotency_Key="k")


def test_a_request_that_always_fails_the_engine_is_given_up(gateway, engine):
    engine.faults.extend([("error", 3), 500, 500])
    assert "cannot serve" in gateway.post(COMPLETIONS, BODY).json()["error"]["message"]
    assert (len(engine.requests), gateway.ask(COMPLETIONS, BODY)["usage"]["completion_tokens"]) == (3, 30)
    assert engine.generated == 30


def test_limits_on_a_body_and_on_choices_at_once(serve, engine, threads):
    gateway = serve("--endpoint", engine.url, "--max-requests", "3")
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert gateway.http.post(COMPLETIONS, content=(b" " * 2**20 for _ in range(65))).status_code == 413
    engine.hold_at = 1
    running = threads.submit(gateway.ask, COMPLETIONS, {**BODY, "n": 3})
    wait_until(lambda: engine.held == 3)
    assert gateway.post(COMPLETIONS, BODY).status_code == 429
    engine.hold_at = None
    running.result()
    wait_until(lambda: gateway.metric("running") == 0)
    gateway.ask(COMPLETIONS, BODY)


def test_other_routes_pass_through_and_it_says_so_once(gateway):
    assert gateway.http.get("/v1/models").json()["data"][0]["id"] == "tiny"
    assert "not durable" not in gateway.log.read_text()
    for _ in range(2):
        seen = gateway.ask("/v1/embeddings?a=%20b", {"input": "x"}, Authorization="Bearer own")
        assert (seen["path"], seen["body"]) == ("/v1/embeddings?a=%20b", '{"input":"x"}')
        assert seen["headers"]["Authorization"] == "Bearer own"
    assert gateway.log.read_text().count("not durable") == 1


def test_a_client_that_does_not_read_holds_up_nothing(gateway, engine):
    stream = gateway.events(COMPLETIONS, {**BODY, "max_tokens": 30_000, "logprobs": 0, "return_token_ids": True})
    first = next(stream)
    wait_until(lambda: gateway.query("SELECT FROM ledger.events WHERE type = 'complete'"))
    assert len(joined([first, *stream])["ids"]) == 30_000


def test_while_the_database_is_away_a_stream_goes_on_but_does_not_end(engine, tmp_path, threads):
    with own_server(tmp_path / "postgres") as server:
        schema.migrate(server.url())
        with Gateway(server.url(), tmp_path, "--endpoint", engine.url) as gateway:
            server.kill()
            stream, events = gateway.events(COMPLETIONS, {**BODY, "return_token_ids": True}), []
            while len(joined(events)["ids"]) < 30:
                events.append(next(stream))
            ending = threads.submit(list, stream)
            wait_until(lambda: "trying again" in gateway.log.read_text())
            assert (joined(events)["finish"], ending.done()) == ([], False)
            server.start()
            assert joined(ending.result())["finish"] == ["length"]
