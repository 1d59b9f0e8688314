"""Rows that are not an OpenAI chat: other APIs' batches, multiple choice, `--template` and Parquet's JSON."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts.row_template import template_text
from tests.support.jobs.prompt_files import load, read

ASK = [{"role": "user", "content": "Name a river."}]
SCHEMA = {"type": "object", "properties": {"type": {"type": "array", "items": {"type": "number"}}}}
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}
CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {"at": "map"}}}
CALLED = [
    {"role": "system", "content": "Be brief."},
    *ASK,
    {"role": "assistant", "content": "So.", "tool_calls": [CALL]},
]
SETTINGS = {"max_tokens": 3, "stop": ["."], "top_k": 2, "template_arguments": {"enable_thinking": False}}
ANTHROPIC = {
    "model": "m",
    "max_tokens": 3,
    "top_k": 2,
    "stop_sequences": ["."],
    "thinking": {"type": "disabled"},
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "messages": [
        *ASK,
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "So."},
                {"type": "tool_use", "id": "call00000", "name": "look", "input": {"at": "map"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00000", "content": "Po"}]},
    ],
}
CAPITALS = {"type": "OBJECT", "properties": {"type": {"type": "ARRAY", "items": {"type": "NUMBER"}}}}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "generationConfig": {
        "maxOutputTokens": 3,
        "topK": 2,
        "stopSequences": ["."],
        "thinkingConfig": {"thinkingBudget": 0},
    },
    "tools": [{"functionDeclarations": [{**TOOL["function"], "parameters": CAPITALS}]}],
    "contents": [
        {"parts": [{"text": "Name a river."}]},
        {"role": "model", "parts": [{"text": "So."}, {"functionCall": {"name": "look", "args": {"at": "map"}}}]},
        {"role": "user", "parts": [{"function_response": {"name": "look", "response": "Po"}}]},
    ],
}


@pytest.mark.parametrize(
    "row",
    [
        {"custom_id": "r", "params": ANTHROPIC},
        {"requests": [{"custom_id": "r", "params": ANTHROPIC}]},
        {"key": "r", "request": GEMINI},
        {"key": "r", **GEMINI},
    ],
    ids=["anthropic", "anthropic's body", "gemini", "gemini inline"],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_another_apis_request_asks_the_same_with_the_same_settings(tmp_path, row, indent):
    [prompt], _, notes = load(tmp_path, json.dumps(row, indent=indent).encode())
    result = prompt.content.pop()
    assert (prompt.id, prompt.content, prompt.tools, prompt.settings) == ("r", CALLED, [TOOL], SETTINGS)
    assert (result["role"], result["tool_call_id"], result["content"]) == ("tool", "call00000", "Po")
    assert "Warning" not in notes and "Not sent" not in notes


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"params": {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]}}, "not text"),
        ({"params": {"messages": [*ASK, {"role": "assistant", "content": "The"}]}}, "beginning of the assistant's"),
        ({"params": {"messages": ASK, "tools": [{"type": "web_search_20250305", "name": "s"}]}}, "not a function"),
        ({"request": {"contents": [{"parts": [{"text": "a"}, {"fileData": {"fileUri": "u"}}]}]}}, "not text"),
        ({"request": {"contents": "a", "tools": [{"googleSearch": {}}]}}, "not a function"),
        ({"request": {"contents": "a", "generationConfig": 5}}, "an object"),
        ({"request": {"contents": "a", "generationConfig": {"responseSchema": CAPITALS}}}, "needs a server"),
    ],
)
def test_what_such_a_request_has_that_cannot_be_sent_is_refused(tmp_path, row, cause):
    with pytest.raises(UsageError, match=f"line 1: .*{cause}"):
        load(tmp_path, [row])


def as_csv(row):
    cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
    csv.writer(text := io.StringIO()).writerows([row, cells])
    return text.getvalue().encode()


def test_bfcl_and_arena_hard(tmp_path):
    pythons = {"type": "dict", "properties": {"type": {"type": "tuple", "items": {"type": "float"}}}}
    row = {"id": "r", "question": [ASK, ASK], "function": [{**TOOL["function"], "parameters": pythons}]}
    for [prompt], _, notes in (load(tmp_path, [row]), load(tmp_path, as_csv(row), "p.csv")):
        assert (prompt.content, prompt.tools, "only the first" in notes) == (ASK, [TOOL], True)
    assert (
        "`involved_classes` names are not sent" in load(tmp_path, [{"question": [ASK], "involved_classes": ["A"]}])[2]
    )
    assert load(tmp_path, [{"prompt": "Explain.", "function": "def f(): pass"}])[0][0].tools is None
    assert read(tmp_path, [{"question_id": "r", "turns": [{"content": "Name a river."}]}]) == [("r", ASK)]


METALS = ["iron", "salt", "wood", "7"]
LISTED = "Which?\nA. iron\nB. salt\nC. wood\nD. 7"


@pytest.mark.parametrize(
    "choices",
    [
        {"A": "iron", "B": "salt", "C": "wood", "D": 7.0},
        dict(zip(["Option A", "Option B", "Option C", "Option D"], METALS, strict=True)),
        dict(zip(["opa", "opb", "opc", "opd"], METALS, strict=True)),
        {f"choice{number}": text for number, text in enumerate(METALS, 1)},
        {"choices": METALS},
        {"choices": {"text": METALS, "label": [*"ABCD"]}},
        {"options": dict(zip("ABCD", METALS, strict=True))},
        {"options": ["A)iron", "B)salt", "C)wood", "D)7"]},
    ],
    ids=str,
)
def test_choices_follow_their_question_once(tmp_path, choices):
    wanted = [(0, [{"role": "user", "content": LISTED}])]
    assert read(tmp_path, [{"question": "Which?", **choices, "answer": "A"}]) == wanted
    assert read(tmp_path, [{"question": LISTED, **choices}]) == wanted
    assert read(tmp_path, [{"prompt": "iron/salt/wood/7?", **choices}]) == [(0, "iron/salt/wood/7?")]


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"question": "Which?", "passage": "Ore."}, "Ore.\n\nWhich?"),
        ({"instruction": "Which?", "context": "Ore."}, "Ore.\n\nWhich?"),
        ({"instruction": "Which?", "context": ""}, "Which?"),
        ({"question": "Which?", "article": "Ore.", "options": METALS}, f"Ore.\n\n{LISTED}"),
        ({"query": "Which?", "documents": ["Ore.", "Salt."], "context": "Mines."}, "Mines.\n\nOre.\nSalt.\n\nWhich?"),
        ({"question": "Which?", "context": {"title": ["Ore"]}}, '{"title": ["Ore"]}\n\nWhich?'),
        ({"question": "Given: Ore. Which?", "context": "Ore.\n"}, "Given: Ore. Which?"),
        ({"instruction": "Multiply by 15.", "context": "5"}, "5\n\nMultiply by 15."),
        ({"instruction": "Translate.", "context": "ran"}, "ran\n\nTranslate."),
        ({"question": "Which?", "context": "salt", "options": METALS}, f"salt\n\n{LISTED}"),
        ({"question": "[1] Ore.\n[2] Salt.\nWhich?", "documents": ["Ore.", "Salt."]}, "[1] Ore.\n[2] Salt.\nWhich?"),
        ({"question": "Which?", "context": float("nan")}, "Which?"),
        ({"question": "Which?", **dict(zip("ABCD", METALS, strict=True)), "E": float("nan")}, LISTED),
    ],
)
def test_a_passage_comes_before_its_question_once(tmp_path, row, asked):
    [prompt], _, notes = load(tmp_path, [row], chat=False)
    assert (prompt.content, "Warning" in notes) == (asked, False)


@pytest.mark.parametrize(
    ("options", "warns"),
    [({"digests": None}, True), ({"template": "{question}"}, True), ({"ignore_fields": ("passage",)}, False)],
)
def test_a_passage_stays_out_of_an_earlier_releases_job_or_on_request(tmp_path, options, warns):
    [prompt], _, notes = load(tmp_path, [{"question": "Which?", "passage": "Ore."}], chat=False, **options)
    assert (prompt.content, "`passage` looks like a part" in notes) == ("Which?", warns)


def test_an_empty_choice_moves_no_label(tmp_path):
    rows = read(tmp_path, b"input,A,B,C,D,E\nWhich?,iron,,wood,air,\nWhich?,,b,c,d,e\n", "p.csv", chat=False)
    assert rows == [(0, "Which?\nA. iron\nC. wood\nD. air"), (1, "Which?\nB. b\nC. c\nD. d\nE. e")]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"question": "3 + 4?", "a": 3, "b": 4}, {}),
        ({"question": "Which?", "choices": "iron or salt"}, {}),
        ({"prompt": "It is", "choices": METALS}, {}),
        ({"question": "Which?", "choices": METALS}, {"template": "{question}"}),
        ({"question": "Which?", "choices": METALS}, {"digests": None}),
    ],
)
def test_what_may_not_be_choices_is_named_and_not_sent(tmp_path, row, options):
    [prompt], _, notes = load(tmp_path, [row], chat=False, **options)
    assert (prompt.content, "Warning, in 1 row: what looks like its choices" in notes) == (
        next(iter(row.values())),
        True,
    )


def test_a_template_builds_the_same_prompt_from_any_format(tmp_path):
    row = {"ID": "r", "The Topic": "Ore {x}", "temperature": 900, "choices": METALS, "meta": {"k": ["a", "b"]}}
    template = template_text(r"{the topic} at { temperature }, {id}, {meta[k][1]}:\n{choices}\n\boxed{{}}")
    wanted = "Ore {x} at 900, r, b:" + LISTED.removeprefix("Which?") + "\n\\boxed{}"
    for data, name in [([row], "p.jsonl"), (as_csv(row), "p.csv")]:
        [prompt], _, notes = load(tmp_path, data, name, template=template)
        assert (prompt.id, prompt.content, prompt.settings) == ("r", [{"role": "user", "content": wanted}], None)
        assert "Warning" not in notes
    (tmp_path / "template").write_bytes(b"\xef\xbb\xbfa \\neq\r\n{prompt}\r\n")
    from_file = template_text(str(tmp_path / "template"))
    assert read(tmp_path, b"b\n", "p.txt", template=from_file, chat=False) == [(0, "a \\neq\nb")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{questoin}", "line 1: it has no `questoin`"),
        ("{{ question }}", "names no field"),
        (r"{question} \boxed{}", "braces that name no field"),
        ("{question.__class__}", "it has no `question.__class__`"),
        ("{question[3]}", r"has no \[3\]"),
        ("{note}", "the prompt is empty"),
        (r"{question} \neq", "Put it in a file"),
        ("no-such-file", "or its file"),
    ],
)
def test_a_template_that_would_ask_something_else_is_refused(tmp_path, template, cause):
    with pytest.raises(UsageError, match=cause):
        load(tmp_path, [{"question": "Which?", "note": None}], template=template_text(template))


def test_json_in_parquet_is_read_at_any_depth_and_text_stays_text(tmp_path):
    def as_json(*values):
        return pyarrow.array(map(json.dumps, values), pyarrow.json_())

    function = pyarrow.StructArray.from_arrays(
        [pyarrow.array(["f"]), as_json({"default": None})], ["name", "parameters"]
    )
    lists = {"messages": as_json(*ASK), "tools": function}
    columns = {name: pyarrow.ListArray.from_arrays([0, 1], items) for name, items in lists.items()}
    pyarrow.parquet.write_table(pyarrow.table({**columns, "id": as_json(7), "note": ["[1]"]}), data := io.BytesIO())
    [prompt], _, _ = load(tmp_path, data.getvalue(), "p.parquet", keep_columns=True)
    assert (prompt.id, prompt.content, prompt.columns["note"]) == (7, ASK, "[1]")
    assert prompt.tools[0]["function"] == {"name": "f", "parameters": {"default": None}}


@pytest.mark.peers
def test_chats_that_datasets_has_saved(tmp_path):
    import datasets

    other = {
        "type": "function",
        "function": {"name": "f", "description": "F.", "parameters": {"properties": {"a": {}}}},
    }
    rows = [
        {"messages": ASK, "tools": [TOOL]},
        {"messages": [*CALLED, {"role": "tool", "content": "1"}], "tools": [other]},
    ]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(data := io.BytesIO())
    assert load(tmp_path, data.getvalue(), "p.parquet")[1] == load(tmp_path, rows)[1]
