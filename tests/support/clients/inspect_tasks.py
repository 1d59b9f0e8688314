"""Tasks for Inspect. `epochs` has two turns of random reasoning, and its fourth epoch waits between them at $HOLD."""

import asyncio
import os
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool


@tool
def weather():
    async def execute(city: str):
        """Gives the weather in a city.

        Args:
            city: Its name.
        """
        return f"It is sunny in {city}."

    return execute


@task
def agent():
    return Task([Sample("How is the weather?")], solver=[use_tools(weather()), generate()])


@solver
def two_turns():
    async def solve(state, generate):
        state = await generate(state)
        hold = Path(os.environ["HOLD"])
        if state.epoch == 4 and hold.exists():
            hold.write_text(state.output.message.content[0].reasoning)
            await asyncio.sleep(600)
        state.messages.append(ChatMessageUser(content="at random"))
        return await generate(state)

    return solve


@task
def epochs():
    return Task([Sample("one at random"), Sample("two at random")], solver=two_turns())
