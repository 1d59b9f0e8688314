import json

import pytest

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate import prompt_file
from prefix_ledger.jobs.generate.prompts import Prompts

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
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "commas": CLEAN.replace("\n", ",\n").encode(),
    "a data frame's id": CLEAN.replace("7", "7.0").encode(),
    "capitals": CLEAN.replace('"id"', '"ID"').replace('"prompt"', '"Prompt"').encode(),
    "null fields": CLEAN.replace('{"prompt"', '{"id": null, "messages": null, "prompt"').encode(),
    "a chat as the prompt": CLEAN.replace('"messages"', '"prompt"').encode(),
}


def read(tmp_path, data, name="mes prompts é.jsonl"):
    (tmp_path / name).write_bytes(data)
    return [(prompt.id, prompt.content) for prompt in prompt_file.read_prompts(tmp_path / name)]


@pytest.mark.parametrize("name", ["mes prompts é.jsonl", "prompts.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, form, name):
    assert repr(read(tmp_path, SAVED[form], name)) == repr(WANTED)


def test_the_digest_follows_the_prompts_and_not_the_form(tmp_path):
    def digest(data):
        (tmp_path / "p.jsonl").write_bytes(data)
        prompts = Prompts(tmp_path / "p.jsonl")
        prompts.close()
        return prompts.digest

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
        (b'{"prompt": "a"} {"prompt": "SECRET"}', "line 1: there is more after"),
        (b'[\n{"prompt": "a"},\n{"prompt": SECRET}]', "line 3: it is not JSON"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3: the array is not closed"),
        (b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: there is more after the array"),
        (b'{"text": "SECRET"}', "line 1: it needs `prompt` or `messages`"),
        (b'{"prompt": "a", "messages": []}', "has both"),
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


def test_what_would_be_misread_as_text_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"a \.csv file"):
        read(tmp_path, b"id,prompt\n1,Hello\n", "p.csv")
    with pytest.raises(UsageError, match="line 2: it is JSON, but the file begins as text"):
        read(tmp_path, b"My prompts\n" + SAVED["clean"], "p.txt")


def test_limits_and_missing_files(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_file, "MAX_CHARACTERS", 50)
    with pytest.raises(UsageError, match="line 1: it is longer than 50"):
        read(tmp_path, b"x" * 51, "p.txt")
    with pytest.raises(UsageError, match="Use JSON Lines"):
        read(tmp_path, SAVED["indented array"])
    with pytest.raises(UsageError, match="No such file"):
        list(prompt_file.read_prompts(tmp_path / "absent.txt"))
