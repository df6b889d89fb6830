"""Agents on the official OpenAI client."""

import contextlib
import json
import time

import openai

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "dawdle", "description": "Answers.", "parameters": SCHEMA}}]


async def run(row, base_url, api_key):
    """Streams for every second row, and returns a reward that depends on all that it was told."""
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    messages, told = [{"role": "user", "content": row["question"]}], []
    for _ in range(3):
        request = {"model": "any", "messages": messages, "tools": TOOLS, "max_tokens": 5}
        if int(row["answer"][-1]) % 2:
            async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                await stream.until_done()
                reply = stream.current_completion_snapshot
        else:
            reply = await client.chat.completions.create(**request)
        message = reply.choices[0].message
        told.append(reply.usage.completion_tokens)
        messages.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = json.loads(call.function.arguments)["text"] + "<|im_end|>"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return {"score": sum(told) + len(told) / 10, "requests": len(told), "correct": len(told) > 1, "note": "Text."}


async def wayward(row, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    ask = {"model": "any", "messages": [{"role": "user", "content": "Why?"}]}
    statuses = []
    match row["how"]:
        case "bad requests":
            tries = [(client.with_options(api_key="other"), {}), (client, {"n": 2}), (client, {"messages": []})]
            for own, extra in tries:
                try:
                    await own.chat.completions.create(**ask | extra)
                except openai.APIStatusError as error:
                    statuses.append(error.status_code)
            await client.chat.completions.create(**ask)
        case "impatient":
            await client.with_options(timeout=0.3, max_retries=9).chat.completions.create(**ask)
        case "endless":
            while True:
                await client.chat.completions.create(**ask)
        case "stubborn":
            while True:
                with contextlib.suppress(openai.APIError):
                    await client.chat.completions.create(**ask)
        case "hang":
            time.sleep(1000)
    return sum(statuses) + 1
