"""The prompt of a later turn that must begin with the exact tokens of the turns before it.

Rendering the conversation again often gives other tokens: a template drops earlier reasoning, and the tokenizer may
not split a text as the model did. So only what follows the last answer is taken from the rendered prompt.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from prefix_ledger.gateway.requests import CHAT, Json

Ask = Callable[[str, Json], Awaitable[Any]]


async def prompt_after(prefix: list[int], chat: Json, ask: Ask) -> list[int] | None:
    """None if the rendered prompt already begins with `prefix`, or if the last answer's end cannot be found in it."""
    whole: list[int] = (await ask(f"{CHAT}/render", chat))["token_ids"]
    answers = [number for number, message in enumerate(chat["messages"]) if message.get("role") == "assistant"]
    if whole[: len(prefix)] == prefix or not answers:
        return None
    earlier = {"messages": chat["messages"][: answers[-1] + 1], "add_generation_prompt": False}
    head: list[int] = (await ask(f"{CHAT}/render", chat | earlier | {"continue_final_message": False}))["token_ids"]
    while head and (await ask("/detokenize", {"model": chat.get("model"), "tokens": head[-1:]}))["prompt"].isspace():
        head.pop()
    return spliced(prefix, head, whole)


def spliced(prefix: list[int], head: list[int], whole: list[int]) -> list[int] | None:
    """`head` is the conversation up to the token that closes its last answer, and `whole` is all of it."""
    # A template may show an answer's reasoning only while it is the last, so the closing tokens are counted.
    in_head, in_whole = ([at for at, token in enumerate(each) if [token] == head[-1:]] for each in (head, whole))
    if not head or len(in_whole) < len(in_head):
        return None
    end = in_whole[len(in_head) - 1]
    # Where a template has no closing token, the last one is a word, and counting words can lead anywhere.
    is_same_before = len(in_head) > 1 and whole[: in_head[-2] + 1] == head[: in_head[-2] + 1]
    if not is_same_before and whole[: end + 1][-2:] != head[-2:]:
        return None
    # The model has made the closing token itself unless it was cut off. Some also make the tag of the next turn.
    rest = whole[end:]
    made = next(count for count in (2, 1, 0) if prefix[len(prefix) - count :] == rest[:count])
    return prefix + rest[made:]
