"""An agent that asks several questions side by side, which arrive in no fixed order."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from openai import AsyncOpenAI, OpenAI

EXPERTS = ["Ada", "Bo", "Cy"]


def shuffled(values):
    """The worker seeds `random`, so this takes its chance from the system."""
    return sorted(values, key=lambda _: os.urandom(4))


def question_for(expert, row):
    return [{"role": "user", "content": f"{expert}: {row['question']}"}]


async def run(row, base_url, api_key):
    create = AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create

    async def consult(expert):
        messages = question_for(expert, row)
        messages += [(await create(model="policy", messages=messages)).choices[0].message]
        messages += [{"role": "user", "content": "<tool_response>\nSure?\n</tool_response>"}]
        return (await create(model="policy", messages=messages)).choices[0].message.content

    answers = await asyncio.gather(*map(consult, shuffled(EXPERTS)))
    return sum(row["answer"] in answer for answer in answers)


def run_in_threads(row, base_url, api_key):
    create = OpenAI(base_url=base_url, api_key=api_key).responses.create
    with ThreadPoolExecutor() as threads:
        replies = threads.map(lambda expert: create(model="policy", input=question_for(expert, row)), shuffled(EXPERTS))
    return sum(row["answer"] in reply.output_text for reply in replies)
