"""A taskset and harness for verifiers. An episode has two random turns, and the third waits between them at $HOLD."""

import asyncio
import itertools
import os
from pathlib import Path

import openai
import verifiers.v1 as vf

__all__ = ["TwoTurnsHarness", "TwoTurnsTaskset"]
_episodes = itertools.count(1)


class TwoTurnsTaskset(vf.Taskset[vf.Task, vf.TasksetConfig]):
    def load(self):
        return [vf.Task(vf.TaskData(idx=0, prompt="one at random"))]


class TwoTurnsHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        client, hold, messages = openai.AsyncOpenAI(base_url=endpoint, api_key=secret), Path(os.environ["HOLD"]), []
        for text in (data.prompt, "at random"):
            if messages and next(_episodes) == 3 and hold.exists():
                hold.write_text(messages[-1]["content"])
                await asyncio.sleep(600)
            messages.append({"role": "user", "content": text})
            reply = await client.chat.completions.create(model=ctx.model, messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
