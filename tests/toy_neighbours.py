"""Async environments and agents that share a worker, some of which are bad neighbours."""

import asyncio
import contextlib
import io
import os
import re
import time
from pathlib import Path
from random import SystemRandom, randrange

import aiohttp
import numpy

DEFAULTS = {"key": None}
ONE_AT_A_TIME = asyncio.Semaphore(1)


async def misbehave(how):
    match how:
        case "exit":
            os._exit(3)
        case "block":
            time.sleep(1000)
        case "spin":
            re.match(r"(a+)+$", "a" * 60 + "b")  # It holds the interpreter's lock.
        case "hang":
            await asyncio.sleep(1000)
        case "raise":
            raise KeyError(how)
        case "block briefly":
            await asyncio.sleep(0.02)
            time.sleep(0.6)


class Dice:
    """Throws with the global generators, and does what the model's text says."""

    log = None

    def reset(self, log, folder=None):
        self.log = Path(log)
        self.note("opened")
        if folder:
            os.chdir(folder)
        return ""

    async def step(self, text):
        await misbehave(text)
        if text == "where":
            return os.getcwd(), 0, False
        if text == "hurry":
            await asyncio.wait_for(self.dawdle(), 0.4)
        first = randrange(1000)
        await asyncio.sleep(0.01)
        return f"{first} {await asyncio.to_thread(randrange, 1000)} {numpy.random.randint(1000)}", 1, text == "end"

    async def dawdle(self):
        for _ in range(5):
            await asyncio.sleep(0.03)

    async def close(self):
        if self.log:
            self.note("closed")

    def note(self, what):
        with self.log.open("a") as file:
            file.write(f"{what} {os.getpgrp()}\n")


class Brittle:
    """Dies at about one step in four, as the turn and its global generator have it."""

    def reset(self, **row):
        return ""

    def step(self, text):
        if (randrange(10) + len(text)) % 4 == 0:
            os._exit(3)
        return str(randrange(100)), len(text) % 5 / 4, randrange(3) == 0


class AsyncBrittle(Brittle):
    async def step(self, text):
        await asyncio.sleep(SystemRandom().random() * 0.01)
        return super().step(text)


async def agent(row, base_url, api_key):
    """Asks twice, and earns the length of what it was told. With `how` it may keep its key where others see it."""
    settings = DEFAULTS if row["how"] == "global key" else {}
    settings["key"] = api_key
    told = ""
    async with aiohttp.ClientSession() as session:
        for _ in range(2):
            await asyncio.sleep(0.05)
            headers = {"Authorization": f"Bearer {settings['key']}"}
            body = {"messages": [{"role": "user", "content": f"Why? {told}"}]}
            async with session.post(f"{base_url}/chat/completions", json=body, headers=headers) as reply:
                told += (await reply.json())["choices"][0]["message"]["content"]
            await misbehave(row["how"])
    return len(told)


async def limited(row, base_url, api_key):
    async with ONE_AT_A_TIME:
        return await agent(row, base_url, api_key)


class Echo:
    """Shows what it has printed, as a REPL does."""

    def reset(self):
        return ""

    async def step(self, text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            await asyncio.sleep(0.05)
            print(text, end="")
        return printed.getvalue(), 1, True


class Stack:
    """Changes a list of its class for a moment, in a way that its code does not show."""

    said = ["start"]  # noqa: RUF012

    def reset(self):
        return ""

    async def step(self, text):
        self.said.append(text)
        await asyncio.sleep(0.05)
        seen = " ".join(self.said)
        await asyncio.sleep(0.05)
        self.said.remove(text)
        await asyncio.sleep(0.1)
        return seen, 1, True
