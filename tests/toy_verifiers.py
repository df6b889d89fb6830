"""Runs our bridge's script with a small game in the library's place. `make test-libraries` has the real one."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import aiohttp

spec = importlib.util.spec_from_file_location("bridge", sys.argv[-1])
bridge = importlib.util.module_from_spec(spec)
spec.loader.exec_module(bridge)


class Player:
    """Task N pays N and a thousandth for each character. A reply may also say how the episode is to fail."""

    def __init__(self, taskset, given):
        print("This is no answer.")
        self.given = given
        self.tasks = [SimpleNamespace(hash=f"{taskset}{number}") for number in range(given.get("count", 3))]
        self.environment = SimpleNamespace(serving=contextlib.nullcontext)

    async def play(self, task, base_url, api_key):
        body = {"model": "policy", "messages": [{"role": "user", "content": f"Task {task}"}]}
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as http:
            reply = await (await http.post(f"{base_url}/chat/completions", json=body)).json()
        text = reply["choices"][0]["message"]["content"]
        if text == "die once" and not Path(self.given["mark"]).exists():
            Path(self.given["mark"]).touch()
            os._exit(1)
        term = SimpleNamespace(score=task)
        trace = SimpleNamespace(
            ok=True, errors=[], reward=task + len(text or "") / 1000, rewards={"task": term}, metrics={}
        )
        trace.agent = SimpleNamespace(trainable=True)
        episode = SimpleNamespace(traces=[trace], errors=[])
        if text in ("ProviderError", "SandboxError"):
            trace.errors = [SimpleNamespace(type=text, message="no", status_code=400 if "Provider" in text else None)]
            return bridge.failure_of(episode)
        return {"result": bridge.result_of(episode, ["agent"], has_roles=False)}


bridge.Player = Player
bridge.check_release = lambda: None
bridge.main()
