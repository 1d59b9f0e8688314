"""Files of prompts as people save them, and rows as data sets write them."""

import csv
import gzip
import io
import json
from datetime import date

import pyarrow
import pyarrow.parquet
import pytest

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs import text_files
from prefix_ledger.jobs.generate.prompts import files
from tests.support.jobs.prompt_files import load, read

CHAT = [{"role": "user", "content": "Grüß dich"}]
RECORDS = [{"id": "café", "prompt": "one\u2028line 海"}, {"id": 7, "messages": CHAT}, {"prompt": " third "}]
WANTED = [("café", "one\u2028line 海"), (7, CHAT), (2, " third ")]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "\n".join(LINES) + "\n"

SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "ctrl-z": CLEAN.encode() + b"\x1a",
    "joined files": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    "array": json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2).encode(),
    "a data frame's id": CLEAN.replace("7", "7.0").encode(),
    "capitals": CLEAN.replace('"id"', '"ID"').replace('"prompt"', '"Prompt"').encode(),
    "null fields": CLEAN.replace('{"prompt"', '{"id": null, "messages": null, "prompt"').encode(),
    "a chat as the prompt": CLEAN.replace('"messages"', '"prompt"').encode(),
}


SAVED["gzip"] = gzip.compress(SAVED["clean"], mtime=0)


@pytest.mark.parametrize("name", ["mes prompts é.jsonl", "prompts.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, form, name):
    assert repr(read(tmp_path, SAVED[form], name)) == repr(WANTED)


def test_the_digest_follows_the_prompts_and_not_the_form(tmp_path):
    def digest(data):
        return load(tmp_path, data)[1]

    assert len({digest(data) for data in SAVED.values()}) == 1
    assert digest(CLEAN.replace("third", "thirst").encode()) != digest(SAVED["clean"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_a_prompt_a_line(tmp_path, encoding):
    text = '[INST] café [/INST] \r\n\r\n  {braces} stay\r\n"quoted"\r\n42'
    wanted = ["[INST] café [/INST]", "  {braces} stay", '"quoted"', "42"]
    assert read(tmp_path, text.encode(encoding), "p.txt") == list(enumerate(wanted))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no prompts"),
        (b"[]", "has no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": "SECRET', "line 3: it is not JSON"),
        (b'{"prompt": "a"} {"prompt": "SECRET"}', "line 1: it is not JSON (Extra data"),
        (b'[\n{"prompt": "a"},\n{"prompt": SECRET}]', "line 3: it is not JSON"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b"}', "cut short"),
        (b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: it is not JSON (Extra data"),
        (b'[\n{"prompt": "a"},\n]', "comma"),
        (b'[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: it is not JSON (Expecting ','"),
        (b'{"prompt": "a"},\n{"prompt": "b"}', "line 1: it is not JSON (Extra data, column 16). Put the values"),
        (b'{\n"prompt": "a"\n}\n{\n"prompt": "b"\n}', "line 4: it is not JSON (Extra data"),
        (b'{"ask": "SECRET"}', "line 1: it needs `prompt` or `messages`. Give --prompt-field with one of `ask`"),
        (b'{"prompt": "a", "messages": []}', "one of `prompt`, `messages`"),
        (b'{"prompt": "a", "prompt": "b"}', "the same field twice"),
        (b'{"prompt": ""}', "the prompt is empty"),
        (b'{"prompt": 5}', "`prompt` must be text"),
        (b'{"messages": "SECRET"}', "a list of objects"),
        (b'{"id": true, "prompt": "a"}', "`id` must be"),
        (b'{"id": NaN, "prompt": "a"}', "`id` must be"),
        (b'{"id": 1, "prompt": "a"}\n{"id": "1", "prompt": "b"}', "line 2: its id is also that of line 1"),
        (b'{"id": 1, "prompt": "a"}\n{"prompt": "b"}', "line 2: its id is also that of line 1"),
        (b'{"prompt": "a"}\n{"prompt": "SECRET caf\xe9"}', "line 2: it is not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16")[:-1], "not valid UTF-16"),
        (b'{"prompt": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_names_its_line_and_cause_and_quotes_nothing(tmp_path, data, message):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, data)
    assert message in str(raised.value)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"- prompt: Hello\n", "p.yaml", "a .yaml file"),
        (gzip.compress(b"<prompts/>", mtime=0), "p.xml.gz", "a .xml file"),
        (b'<?xml version="1.0"?>\n<prompts/>', "p", "not plain text"),
        (b"My prompts\n" + SAVED["clean"], "p.txt", "line 2: it is JSON, but the file begins as text"),
        (SAVED["gzip"][:-9], "p.jsonl.gz", "damaged or cut short"),
        (b"PAR1", "p.parquet", "damaged or cut short"),
        (b"topic,ask\na,b\n", "p.csv", "--prompt-field with one of `topic`, `ask`"),
        (b"id,prompt\n1,Hello, world\n", "p.csv", "line 2: it has more cells"),
        (b'id,prompt\n1,"Hello\n2,World\n', "p.csv", "line 2: a quote is not closed"),
        ("prompt\ncafé".encode("cp1252"), "p.csv", "--encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_would_be_misread_is_refused(tmp_path, data, name, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, data, name)


def test_limits_and_missing_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_CHARACTERS", 50)
    monkeypatch.setattr(text_files, "LONGEST_DOCUMENT", 50)
    with pytest.raises(UsageError, match="line 1: it is longer than 50"):
        read(tmp_path, b"x" * 51, "p.txt")
    with pytest.raises(UsageError, match="Use JSON Lines"):
        read(tmp_path, SAVED["indented array"])
    with pytest.raises(UsageError, match="No such file"):
        list(files.read_rows(tmp_path / "absent.txt", [], None, print))


TEXTS = ['Café, "please";\nor\ttea', "Two"]


def table(delimiter=",", before=""):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [["ID", " Prompt", "Temperature", ""], ["a", TEXTS[0], "0,5", ""], ["", "", "", ""], ["b", TEXTS[1]]]
    )
    return before + text.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("p.csv", table().encode("utf-8-sig"), {}),
        ("p.CSV", table(";", before="sep=;\r\n").encode("cp1252"), {"encoding": "cp1252"}),
        ("p.csv", table(before="My prompts,,\n\n").replace(";\n", ";\r\n").encode(), {}),
        ("p.tsv.gz", gzip.compress(table("\t").encode()), {}),
        ("p.txt", table("\t").encode("utf-16"), {}),
    ],
    ids=range(5),
)
def test_a_table_as_spreadsheets_save_it(tmp_path, name, data, options):
    prompts, _, _ = load(tmp_path, data, name, **options)
    wanted = [("a", TEXTS[0], {"temperature": 0.5}), ("b", TEXTS[1], None)]
    assert [(prompt.id, prompt.content, prompt.settings) for prompt in prompts] == wanted


def test_a_table_of_one_column_keeps_its_commas(tmp_path):
    assert read(tmp_path, b'prompt\nOne, two\n"Three; four"\n', "p.csv") == [(0, "One, two"), (1, "Three; four")]


def test_a_table_that_was_typed_by_hand(tmp_path):
    [prompt], _, _ = load(tmp_path, b'id, prompt, min_p\na, "One, two", 5E-02\n', "p.csv")
    assert (prompt.content, prompt.settings) == ("One, two", {"min_p": 0.05})


ASK = [{"role": "user", "content": "Name a river."}]
BRIEF = [{"role": "system", "content": "Be brief."}, *ASK]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CALLED = [*ASK, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
CALLED += [{"role": "tool", "tool_call_id": "c", "content": "Po"}]
ITEMS = [*ASK, {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}]
ITEMS += [{"type": "function_call_output", "call_id": "c", "output": "Po"}]


def test_parquet_with_verls_columns(tmp_path):
    rows = [{"prompt": ASK, "day": date(2030, 1, 2)}, {"prompt": [{**ASK[0], "name": "Ann"}], "day": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    first, second = load(tmp_path, data.getvalue(), "p.parquet", keep_columns=True)[0]
    assert (first.content, second.content) == (ASK, rows[1]["prompt"])
    assert (first.columns["day"], second.columns["day"]) == ("2030-01-02", None)


@pytest.mark.parametrize(
    ("row", "wanted", "said"),
    [
        (
            {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": ASK, "max_completion_tokens": 3}},
            {"id": "a", "content": ASK, "settings": {"max_tokens": 3}},
            "`body.messages`",
        ),
        ({"body": {"prompt": "Once", "stop": "\n", "n": 2}}, {"content": "Once", "settings": {"stop": ["\n"]}}, "`n`"),
        ({"messages": CALLED, "tools": [TOOL]}, {"content": CALLED, "tools": [TOOL]}, "`tools`"),
        (
            {"responses_create_params": {"input": ITEMS, "tools": [{"type": "function", **TOOL["function"]}]}},
            {"content": CALLED, "tools": [TOOL]},
            "`responses_create_params.input`",
        ),
        (
            {"responses_create_params": {"instructions": "Be brief.", "input": "Name a river."}, "question": "?"},
            {"content": BRIEF},
            "Not sent to the model: `question`",
        ),
        (
            {"conversations": [{"from": "human", "value": "Name a river."}, {"from": "gpt", "value": "Po"}]},
            {"content": ASK},
            "ends with the assistant's answer",
        ),
        (
            {"instruction": "Name", "input": "one", "output": "Po"},
            {"content": [{**ASK[0], "content": "Name\n\none"}]},
            "`input`",
        ),
        ({"question_id": 81, "turns": ["Name a river.", "Again."]}, {"id": 81, "content": ASK}, "only the first"),
        ({"question": "Name a river.", "system": "Be brief."}, {"content": BRIEF}, "`question`"),
        ({"messages": ASK, "context": "Rivers."}, {"content": ASK}, "`context` looks like a part"),
        ({"messages": ASK, "sampling_params": {"top_k": 1}}, {"settings": None}, "`sampling_params` is not applied"),
        ({"task_id": "Set/7", "prompt": "def f():"}, {"id": "Set/7", "content": "def f():"}, "`task_id`"),
        (
            {"messages": [{**ASK[0], "role": "USER"}], "presence_penalty": 1},
            {"content": ASK},
            "`presence_penalty` is not",
        ),
    ],
)
def test_each_shape_of_row_gives_its_question_and_says_what_it_took(tmp_path, row, wanted, said):
    [prompt], _, notes = load(tmp_path, [row])
    assert {name: getattr(prompt, name) for name in wanted} == wanted
    assert said in notes


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": ASK, "images": ["boat.jpg"]}, "`images`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "not text"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, "`narrator`"),
        ({"messages": ASK, "tools": [{"type": "web_search"}]}, "not a function"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "`url`"),
        ({"question": "a", "problem": "b"}, "--prompt-field with one of `question`, `problem`"),
        ({"prompt": "a", "task_id": 1, "uid": 2}, "--id-field with one of `task_id`, `uid`"),
        ({"data": [{"prompt": "a"}]}, "Make each prompt a row"),
        ({"prompt": "a", "top_p": 2}, "`top_p` must be above 0"),
        ({"prompt": "a", "max_tokens": "1.024"}, "plain number"),
        ({"prompt": "a", "response_format": {"type": "json_object"}}, "needs a server"),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}}, "--chat"),
    ],
)
def test_nothing_that_changes_the_question_is_dropped(tmp_path, row, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        load(tmp_path, [row])


def test_a_table_that_may_be_misread_says_so(tmp_path):
    _, _, notes = load(tmp_path, b'id\tprompt\n1\t"To be\n2\tor not"\n', "prompts.tsv")
    assert "on line 2, quotes join lines" in notes
    with pytest.raises(UsageError, match="`prompt` must be JSON"):
        load(tmp_path, f'prompt\n"{ASK}"\n'.encode(), "prompts.csv")


def test_flags_settle_the_rest(tmp_path):
    assert read(tmp_path, [{"custom_id": "a", "params": {"messages": ASK}}], prompt_field="params") == [("a", ASK)]
    row = {"Ask Me": "Name a river.", "prompt": "no", "n°": 5, "temperature": "warm"}
    options = {"prompt_field": "ask me", "id_field": "n°", "ignore_fields": ("temperature",)}
    assert read(tmp_path, [row], **options, system="Be brief.") == [(5, BRIEF)]
    assert read(tmp_path, [row], **options, chat=False) == [(5, "Name a river.")]
    assert read(tmp_path, [{"messages": BRIEF}], system="Be long.") == [(0, BRIEF)]
    assert "ids repeat" in load(tmp_path, [{"task_id": 1, "prompt": "a"}] * 2)[2]
