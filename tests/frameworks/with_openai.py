"""A tool loop on OpenAI's Responses API."""

import json

from openai import AsyncOpenAI

PRICES = {"apple": 3, "pear": 5}
FRUIT = {"type": "object", "properties": {"fruit": {"type": "string"}}, "required": ["fruit"]}
TOOLS = [{"type": "function", "name": "price", "description": "Looks up what a fruit costs.", "parameters": FRUIT}]


async def run(row, base_url, api_key):
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    items = [{"role": "user", "content": row["question"]}]
    for _ in range(4):
        async with client.responses.stream(model="policy", input=items, tools=TOOLS) as stream:
            response = await stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return float(row["answer"] in response.output_text)
        items += response.output
        for call in calls:
            cost = PRICES[json.loads(call.arguments)["fruit"]]
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": f"{cost} coins"})
    return 0.0
