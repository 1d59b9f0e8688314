"""`python agent.py CLIENT [stream]`: one episode with a tool, by a client that has only its default settings."""

import asyncio
import sys

QUESTION = "How is the weather?"


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"It is sunny in {city}."


async def with_openai_agents(streams):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="forecaster", model="tiny", tools=[function_tool(weather)])
    if not streams:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(streams):
    from pydantic_ai import Agent

    async def read(_, events):
        async for _ in events:
            pass

    agent = Agent("openai:tiny", tools=[weather])
    return (await agent.run(QUESTION, event_stream_handler=read if streams else None)).output


async def with_anthropic(streams):
    import anthropic

    client, messages = anthropic.Anthropic(), [{"role": "user", "content": QUESTION}]
    tool = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
    asked = {"model": "tiny", "max_tokens": 100, "tools": [tool], "messages": messages}
    while True:
        if streams:
            with client.messages.stream(**asked) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**asked)
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return reply.content[-1].text
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)} for call in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


if __name__ == "__main__":
    print(asyncio.run(globals()[f"with_{sys.argv[1]}"]("stream" in sys.argv)))
