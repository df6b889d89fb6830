"""Agents on the OpenAI Agents SDK."""

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from pydantic import BaseModel

set_tracing_disabled(True)  # Otherwise it sends traces to OpenAI.


class Bill(BaseModel):
    total: int


@function_tool
def price(fruit: str) -> str:
    """Looks up what a fruit costs."""
    return {"apple": "3 coins", "pear": "5 coins"}[fruit]


async def run(row, base_url, api_key):
    """It streams, must begin with a call, and answers in JSON."""
    model = OpenAIResponsesModel("policy", AsyncOpenAI(base_url=base_url, api_key=api_key))
    settings = ModelSettings(tool_choice="required", parallel_tool_calls=False)
    tools = [price, function_tool(lambda: "Open.", name_override="hours")]
    agent = Agent(
        "Clerk", instructions="Be brief.", model=model, model_settings=settings, tools=tools, output_type=Bill
    )
    result = Runner.run_streamed(agent, row["question"], max_turns=20)
    async for _ in result.stream_events():
        pass
    return float(result.final_output.total == int(row["answer"]))


async def run_on_chat(row, base_url, api_key):
    model = OpenAIChatCompletionsModel("policy", AsyncOpenAI(base_url=base_url, api_key=api_key))
    result = await Runner.run(Agent("Clerk", model=model, tools=[price]), row["question"], max_turns=20)
    return float(row["answer"] in result.final_output)
