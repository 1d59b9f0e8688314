"""`generate` when the model's template, tokenizer or parser changes between launches, and under a served alias."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from prefix_ledger import errors
from prefix_ledger.jobs.generate import lifecycle
from prefix_ledger.jobs.generate.plan import Plan
from prefix_ledger.jobs.generate.settings import Job
from tests.support.engines.stand_in_servers import SglangStandIn, VllmStandIn
from tests.support.jobs.generate_jobs import ThreadPool, read_lines

pytestmark = pytest.mark.peers

CHAT = {"messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]}
TEXT = {"prompt": "Once"}
ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


@pytest.fixture
def server(request, tmp_path):
    with getattr(request, "param", VllmStandIn)(tmp_path) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    files = tmp_path / "p.jsonl", tmp_path / "out.jsonl"
    return Job(*files, server.model, store=str(tmp_path / "s"), endpoint=server.url, max_tokens=4)


@pytest.fixture
def run(url):
    def run(job, *rows, **options):
        job.prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return lifecycle.generate(job, url, pool=ThreadPool(url), **options)

    return run


def set_template(server, template):
    Path(server.model, "chat_template.jinja").write_text(template)


def swap_two_tokens(server):
    saved = json.loads((path := Path(server.model, "tokenizer.json")).read_text())
    tokens = saved["model"]["vocab"]
    tokens["~"], tokens["|"] = tokens["|"], tokens["~"]
    path.write_text(json.dumps(saved))


def end_at_another_token(server):
    Path(server.model, "generation_config.json").write_text('{"eos_token_id": 5}')


@pytest.mark.parametrize(
    ("change", "row", "named"),
    [
        (partial(set_template, template=ONLY_USERS), CHAT, "chat template"),
        (swap_two_tokens, TEXT, "tokenizer"),
        (end_at_another_token, TEXT, "tokenizer"),
    ],
)
def test_a_change_is_refused_by_name_with_the_ledger_or_without(job, server, run, tmp_path, change, row, named):
    run(job, row)
    (copy := tmp_path / "copy.jsonl").write_bytes(written := job.out.read_bytes())
    change(server)
    with pytest.raises(errors.UsageError, match=f"the model's {named} has changed"):
        run(job, row, row)
    with pytest.raises(errors.UsageError, match=f"line 1 was made from .*{named}"):
        run(replace(job, out=copy), row, row)
    assert job.out.read_bytes() == copy.read_bytes() == written


def test_a_template_counts_from_the_jobs_first_chat(job, server, run):
    run(job, TEXT)
    set_template(server, ONLY_USERS)
    assert run(job, TEXT, CHAT).results == 2
    set_template(server, ONLY_USERS + "!")
    with pytest.raises(errors.UsageError, match="chat template has changed"):
        run(job, TEXT, CHAT, CHAT)


def test_a_job_of_the_second_release_keeps_its_prompts_and_says_what_they_lack(job, server, run, monkeypatch, tmp_path):
    set_template(server, ONLY_USERS)
    with monkeypatch.context() as patch:
        patch.setattr(lifecycle, "Plan", partial(Plan, is_from_earlier_release=True))
        run(job, CHAT)
    (copy := tmp_path / "copy.jsonl").write_bytes(job.out.read_bytes())
    for out in (job.out, copy):
        notes = []
        run(replace(job, out=out), CHAT, CHAT, note=notes.append)
        assert any("does not show the text of message 1, whose role is `developer`" in note for note in notes)
    run(replace(job, out=tmp_path / "new.jsonl"), CHAT)
    assert [len(request["prompt"]) for request in server.requests] == [len("Hi")] * 3 + [len("Be brief.\n\nHi")]


@pytest.mark.parametrize("server", [VllmStandIn, SglangStandIn], indirect=True)
def test_the_model_may_be_a_served_alias(job, server, run):
    server.card["id"] = "alias"
    if server.kind == "sglang":
        server.card["root"] = "alias"
    assert run(replace(job, model="alias"), CHAT).tokens == 4
    assert run(job if server.kind == "vllm" else replace(job, model="alias"), CHAT).state == "already_finished"


def test_an_alias_of_a_folder_that_is_not_here_says_what_to_do(job, server, run):
    server.card |= {"id": "not a hub name", "root": "/only/on/the/server"}
    with pytest.raises(errors.UsageError, match="Copy its tokenizer"):
        run(replace(job, model="not a hub name"), CHAT)


@pytest.mark.parametrize("server", [SglangStandIn], indirect=True)
def test_sglang_parses_with_its_own_parsers_and_one_failure_stops_no_job(job, server, run):
    def calls(body):
        assert (body["text"], body["tool_call_parser"]) == ("rest", "qwen")
        name = body["tools"][0]["function"]["name"]
        return (500, {}) if name == "bad" else (200, {"normal_text": "", "calls": [{"name": name, "parameters": "{}"}]})

    set_template(server, "{{ tools | tojson }}" + ONLY_USERS)
    server.pages["/server_info"] = {"reasoning_parser": "qwen3", "tool_call_parser": "qwen"}
    server.routes["/separate_reasoning"] = lambda body: (200, {"reasoning_text": body["text"], "text": "rest"})
    server.routes["/parse_function_call"] = calls
    rows = [{**CHAT, "tools": [{"name": name}]} for name in ("f", "bad")]
    job, notes = replace(job, output_format="openai"), []
    run(job, *rows, note=notes.append)
    parsed, whole = (line["response"]["body"]["choices"][0]["message"] for line in read_lines(job.out))
    assert (parsed["content"], parsed["tool_calls"][0]["function"]) == (None, {"name": "f", "arguments": "{}"})
    assert (len(parsed["reasoning_content"]), len(whole["content"]), "tool_calls" in whole) == (4, 4, False)
    assert "line 2 has its result as the model wrote it" in notes[-1]
    server.pages["/server_info"] = {}
    with pytest.raises(errors.UsageError, match="parser of reasoning and tool calls has changed"):
        run(job, *rows, CHAT)


def test_a_vllm_that_parses_nothing_for_us_is_named_with_its_flag(job, server, run):
    server.routes["/v1/chat/completions/derender"] = lambda body: (403, {})
    notes = []
    assert run(replace(job, output_format="openai"), CHAT, note=notes.append).results == 1
    assert "--enable-scale-out" in notes[-1]
