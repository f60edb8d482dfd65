"""Runs an agent with a tool and a typed result, as each library's docs show. It prints both."""

import asyncio
import json
import os
import sys
from typing import Literal

from pydantic import BaseModel

library, api, url, model = sys.argv[1:]
asked = []


class Forecast(BaseModel):
    city: Literal["Oslo"]
    is_cold: bool


def get_weather(city: str) -> str:
    """Tell the weather in a city."""
    asked.append(city)
    return "Snow"


async def openai_agents():
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="none")
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1")
    import agents

    agents.set_default_openai_api("chat_completions" if api == "chat" else api)
    agent = agents.Agent(
        name="Forecaster",
        model=f"openai/{model}",
        tools=[agents.function_tool(get_weather)],
        output_type=Forecast,
    )
    whole = await agents.Runner.run(agent, "Is it cold in Oslo?")
    streamed = agents.Runner.run_streamed(agent, "Is it cold in Oslo?")
    async for _ in streamed.stream_events():
        pass
    return whole.final_output, streamed.final_output


async def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models import anthropic, openai
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        provider = AnthropicProvider(base_url=url, api_key="none")
        served = anthropic.AnthropicModel(model, provider=provider)
    else:
        kind = {"responses": openai.OpenAIResponsesModel, "chat": openai.OpenAIChatModel}
        served = kind[api](model, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    agent = Agent(served, tools=[get_weather], output_type=Forecast)
    whole = await agent.run("Is it cold in Oslo?")
    async with agent.run_stream("Is it cold in Oslo?") as streamed:
        return whole.output, await streamed.get_output()


results = asyncio.run({"openai-agents": openai_agents, "pydantic-ai": pydantic_ai}[library]())
print(json.dumps([asked, [result.model_dump() for result in results]]))
