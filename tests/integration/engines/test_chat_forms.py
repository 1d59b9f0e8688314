"""A chat template shows all of a chat, in some form, or the chat is refused by what would be missing."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from prefix_ledger.engines import open_tokenizer
from prefix_ledger.errors import UsageError
from tests.support.engines.stand_in_servers import write_tokenizer

pytestmark = pytest.mark.peers


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def call(number, city):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": f"call0000{number}", "type": "function", "function": function}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "a"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Qtool", "parameters": SCHEMA}}]
ASK = said("user", "Qask")
CALLED = [ASK, said("assistant", None, tool_calls=[call(1, "Qrome")]), said("tool", "Qsun", tool_call_id="call00001")]
CALLED_TWICE = [
    ASK,
    said("assistant", "Qwait", tool_calls=[call(1, "Qrome"), call(2, "Qoslo")]),
    said("tool", "Qsnow", tool_call_id="call00002"),
    said("tool", "Qsun", tool_call_id="call00001"),
]
INSTRUCTED = [said("system", "Qsystem"), said("developer", "Qdeveloper"), ASK]
INTERRUPTED = [ASK, said("assistant", "Qanswer"), said("system", "Qlater"), said("user", "Qagain")]


@pytest.fixture
def shown(tmp_path):
    folder = Path(write_tokenizer(tmp_path))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_positions": 100_000}))

    def shown(template, messages, **options):
        (folder / "chat_template.jinja").write_text(template)
        tokenizer = open_tokenizer(str(folder))
        return tokenizer.decode(tokenizer.encode(messages, **options))

    return shown


def each(body, condition="true"):
    return f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"


PLAIN = "[{{ m.role }}:{{ m.content }}]"


@pytest.mark.parametrize(
    ("template", "messages", "wanted"),
    [
        (each(PLAIN, "m.role != 'developer'"), INSTRUCTED[1:], "[system:Qdeveloper][user:Qask]"),
        (each(PLAIN), INSTRUCTED[1:], "[system:Qdeveloper][user:Qask]"),
        (each("{{ {'system': 'S', 'user': 'U'}.get(m.role, 'A') + m.content }}"), INSTRUCTED[1:], "SQdeveloperUQask"),
        (each(PLAIN, "m.role in ['developer', 'user']"), INSTRUCTED[1:], "[developer:Qdeveloper][user:Qask]"),
        (
            each(PLAIN, "m.role == 'user' or m is sameas messages[0]"),
            INSTRUCTED,
            "[system:Qsystem\n\nQdeveloper][user:Qask]",
        ),
        (each(PLAIN, "m.role != 'system'"), INTERRUPTED, "[user:Qask][assistant:Qanswer][user:Qlater\n\nQagain]"),
        (each("{{ m.content if m.role == 'user' else raise_exception('no') }}"), INSTRUCTED[::2], "Qsystem\n\nQask"),
        (each("{% for part in m.content %}{{ part.text }}{% endfor %}"), [ASK], "Qask"),
    ],
)
def test_a_text_that_would_be_left_out_gets_a_place(shown, template, messages, wanted):
    assert shown(template, messages) == wanted


@pytest.mark.parametrize(
    "arguments",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ c.function.arguments }}",
        "{{ '' + c.function.arguments }}",
        '{ {%- for name, value in c.function.arguments.items() %}"{{ name }}": "{{ value }}"{% endfor %}}',
    ],
)
@pytest.mark.parametrize(
    "calls",
    [
        {"tool_calls": [call(1, "Qrome")]},
        {"tool_calls": [{"name": "weather", "arguments": {"city": "Qrome"}}]},
        {"function_call": call(1, "Qrome")["function"]},
    ],
)
def test_arguments_reach_a_template_in_the_form_that_it_wants(shown, arguments, calls):
    template = each(
        "{{ m.content }}{% for c in m.tool_calls or [] %} {{ c.function.name }}" + arguments + "{% endfor %}"
    )
    assert shown(template, [ASK, said("assistant", None, **calls), CALLED[2]]) == 'Qask weather{"city": "Qrome"}Qsun'


def test_a_template_that_shows_one_call_and_no_text_beside_it_gets_them_in_turn(shown):
    template = each("[{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}]")
    assert re.findall(r"Q\w+", shown(template, CALLED_TWICE)) == ["Qask", "Qwait", "Qrome", "Qsun", "Qoslo", "Qsnow"]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "named"),
    [
        (each("{{ m | tojson }}", "m.role != 'tool'"), CALLED, None, "message 3, whose role is `tool`"),
        (each(PLAIN), [ASK], TOOLS, "show `tools`"),
        (each(PLAIN), CALLED, None, "`tool_calls` of message 2"),
        ("{{ tools[0] }}" + each(PLAIN), [ASK], TOOLS * 2, "show `tools`"),
        ("{{ messages[-1].content }}", INTERRUPTED, None, "message 1, whose role is `user`"),
        (each("{{ raise_exception(m.content) if m.role == 'tool' else m }}"), CALLED, None, "`tool_calls`, `tool`"),
    ],
)
def test_what_no_form_shows_is_refused_by_name(shown, template, messages, tools, named):
    with pytest.raises(UsageError, match=named) as refusal:
        shown(template, messages, tools=tools)
    assert "Q" not in str(refusal.value)


def test_what_a_template_does_not_tell_of_a_tool_or_a_call_is_named(shown):
    notes = []
    template = "{{ tools[0].function.name }}" + each(
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}"
    )
    assert shown(template, CALLED, tools=TOOLS, note=notes.append) == "weatherQaskweatherQsun"
    assert [note.split("`")[1] for note in notes] == ["parameters", "description", "arguments"]


def test_fields_and_arguments_that_change_nothing_are_named(shown):
    notes = []
    template = "{{ 'plain' if brief is false }}" + each("{{ m.name }}{{ m.content }}")
    messages = [said("user", "Qask", name="Ann", mood="calm")]
    assert shown(template, messages, template_arguments={"brief": True, "tone": "x"}, note=notes.append) == "AnnQask"
    assert [re.findall("`(.*)`", note) for note in notes] == [["mood"], ["tone"]]


@pytest.mark.parametrize(
    ("name", "takes_tools"),
    [
        *((name, True) for name in ("qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe")),
        *((name, False) for name in ("deepseekv3", "gemma", "phi3", "llava_next")),
    ],
)
def test_real_templates_show_every_text_or_refuse_tools(shown, name, takes_tools):
    """TRL ships the templates of these models."""
    source = (Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text()
    template = "{% set bos_token = '' %}" + source
    for messages, tools in [(INSTRUCTED, None), (INTERRUPTED, None), (CALLED, TOOLS), (CALLED_TWICE, TOOLS)]:
        if tools and not takes_tools:
            with pytest.raises(UsageError, match="tool"):
                shown(template, messages, tools=tools)
            continue
        text = shown(template, messages, tools=tools)
        assert [word for word in re.findall(r"Q\w+", json.dumps([messages, tools])) if word not in text] == []
        assert "{'city'" not in text and '\\"city' not in text
