"""Reasoning and tool calls in an output, where no server parses it."""

import pytest

from prefix_ledger.engines import open_tokenizer
from prefix_ledger.engines.answers import Answer, Written, parser_for

CALL = '<tool_call>\n{"name": "f", "arguments": {"at": "海"}}\n</tool_call>'
CALLED = [("f", '{"at": "海"}')]


@pytest.mark.parametrize(
    ("prompt", "text", "has_tools", "wanted"),
    [
        ("", "Plain, with a <think> in it.", True, Answer("Plain, with a <think> in it.", None, [])),
        ("", "<think>a</think>b", False, Answer("b", "a", [])),
        ("<think>\n", "a</think>b", False, Answer("b", "a", [])),
        ("", "<think>cut off", False, Answer(None, "cut off", [])),
        ("", f"<think>{CALL}</think>So.\n{CALL}\n{CALL}", True, Answer("So.", CALL, CALLED * 2)),
        ("", CALL, True, Answer(None, None, CALLED)),
        ("", CALL, False, Answer(CALL, None, [])),
        ("", CALL + CALL[:30], True, Answer(CALL + CALL[:30], None, [])),
    ],
)
def test_what_is_not_parsed_stays_in_the_text(prompt, text, has_tools, wanted):
    written = Written(text, [], list(prompt.encode()), [{"type": "function"}] * has_tools, {})
    assert parser_for(open_tokenizer("synthetic")).parse(written) == wanted
