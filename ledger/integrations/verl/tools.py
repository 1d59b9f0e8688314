"""verl's agent loop with tools, made to answer as it did before a crash.

A function's answer is stored as soon as it is given. A tool that is a class may have a state, so it runs again until
its rollout is complete. If it then answers differently, the next turn does not match, and restarts.
"""

from __future__ import annotations

from typing import Any

from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl.session import current


class DurableToolLoop(ToolAgentLoop):
    async def _call_tool(self, tool_call: Any, tools_kwargs: Any, agent_data: Any) -> Any:
        stock = super()._call_tool
        if (session := current.get()) is None:
            return await stock(tool_call, tools_kwargs, agent_data)

        async def answer() -> object:
            response, reward, _ = await stock(tool_call, tools_kwargs, agent_data)
            if response.image or response.video:
                raise UsageError("prefix-ledger's plug-in for verl cannot keep a tool's image or video")
            return response.text, reward

        keep = session.until_complete if isinstance(self.tools.get(tool_call.name), BaseTool) else session.once
        text, reward = await keep(session.next_name("tool"), answer)
        return ToolResponse(text=text), reward, {}


def replace_the_stock_loop() -> None:
    """Under whichever names it goes by in this worker."""
    stock, durable = (f"{kind.__module__}.{kind.__name__}" for kind in (ToolAgentLoop, DurableToolLoop))
    for entry in _agent_loop_registry.values():
        if entry["_target_"] == stock:
            entry["_target_"] = durable
