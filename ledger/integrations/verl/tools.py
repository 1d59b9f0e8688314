"""verl's agent loop with tools, made to answer as it did before a crash. A tool that is a class may have a state."""

from __future__ import annotations

import json
from typing import Any

from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl.rewards import FIELDS_LOST
from prefix_ledger.integrations.verl.slices import current
from prefix_ledger.layer.identity import of_function


def identity(tools: list[Any]) -> str:
    """A stored answer is given without asking the tool, so nothing else would show that the tool has changed."""
    return of_function([(type(each), each.config) if isinstance(each, BaseTool) else each.fn for each in tools])


def _is_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


class DurableToolLoop(ToolAgentLoop):
    async def _call_tool(self, tool_call: Any, tools_kwargs: Any, agent_data: Any) -> Any:
        stock, fields, has_run = super()._call_tool, agent_data.extra_fields, False
        if (playing := current.get()) is None:
            return await stock(tool_call, tools_kwargs, agent_data)

        async def answer() -> object:
            nonlocal has_run
            has_run, before = True, {name: repr(value) for name, value in fields.items()}
            response, reward, _ = await stock(tool_call, tools_kwargs, agent_data)
            if response.image or response.video:
                raise UsageError("prefix-ledger's plug-in for verl cannot keep a tool's image or video")
            noted = {name: value for name, value in fields.items() if repr(value) != before.get(name)}
            return response.text, reward, noted if _is_json(noted) else {FIELDS_LOST: True}

        has_state = isinstance(self.tools.get(tool_call.name), BaseTool)
        text, reward, *kept = await playing.episode.tool(answer, has_state=has_state)
        if not has_run:
            fields.update(*kept)  # the reward function gets these, and may be called again. Format 2 kept none
        return ToolResponse(text=text), reward, {}


def replace_the_stock_loop() -> None:
    """Under whichever names it goes by in this worker."""
    stock, durable = (f"{kind.__module__}.{kind.__name__}" for kind in (ToolAgentLoop, DurableToolLoop))
    for entry in _agent_loop_registry.values():
        if entry["_target_"] == stock:
            entry["_target_"] = durable
