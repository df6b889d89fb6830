"""A pydantic-ai agent with a typed answer, on each of its clients."""

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

Agent.instrument_all(False)


class Bill(BaseModel):
    total: int


def price(fruit: str) -> str:
    """Looks up what a fruit costs."""
    return {"apple": "3 coins", "pear": "5 coins"}[fruit]


async def play(model, row):
    result = await Agent(model, instructions="Be brief.", tools=[price], output_type=Bill).run(row["question"])
    return float(result.output.total == int(row["answer"]))


async def run(row, base_url, api_key):
    return await play(OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key=api_key)), row)


async def run_on_responses(row, base_url, api_key):
    return await play(OpenAIResponsesModel("policy", provider=OpenAIProvider(base_url=base_url, api_key=api_key)), row)


async def run_on_messages(row, base_url, api_key):
    return await play(AnthropicModel("policy", provider=AnthropicProvider(base_url=base_url, api_key=api_key)), row)
