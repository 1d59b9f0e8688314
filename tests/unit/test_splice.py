"""Joining a later turn's prompt to the exact tokens before it. A token is a character here, and `$` closes a turn."""

import pytest

from prefix_ledger.gateway.splice import spliced


@pytest.mark.parametrize(
    ("prefix", "head", "whole", "prompt"),
    [
        pytest.param("q$ A$", "q$ a$", "q$ a$ r$ ", "q$ A$ r$ ", id="the model split its text another way"),
        pytest.param("q$ A", "q$ a$", "q$ a$ r$ ", "q$ A$ r$ ", id="the answer was cut off"),
        pytest.param("q$ (t)a$", "q$ (t)a$", "q$ a$ r$ ", "q$ (t)a$ r$ ", id="the template drops reasoning"),
        pytest.param("q$ (t)$", "q$ (t)$", "q$ $ r$ ", "q$ (t)$ r$ ", id="the answer was all reasoning"),
        pytest.param("Uq (t)aU", "Uq a", "Uq aUr ", "Uq (t)aUr ", id="the model ends with the next turn's tag"),
        pytest.param("q$ a#", "q$ a#", "q$ a$ r$ ", None, id="the closing token is not in the whole"),
        pytest.param("Uq (a)baU", "Uq (a)ba", "Uq baUra ", None, id="the count leads into the next turn"),
        pytest.param("q$ a$", "", "q$ a$ r$ ", None, id="there is no head"),
    ],
)
def test_only_what_follows_the_last_answer_is_taken_from_the_rendered_prompt(prefix, head, whole, prompt):
    assert spliced(*map(list, (prefix, head, whole))) == (prompt and list(prompt))
