"""Plays tasks with the unchanged library, against an endpoint that repeats given turns. Prints each seat's reward."""

import asyncio
import json
import sys

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def main(job):
    seat = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    config = {"taskset": {"id": job["taskset"]}, **{name: dict(seat) for name in job["seats"]}}
    environment = load_environment(resolve_env_config(config))
    tasks = list(environment.taskset.take(max(job["tasks"]) + 1))
    rewards = []
    async with environment.serving():
        for number, task in enumerate(job["tasks"]):
            client = EvalClientConfig(base_url=f"{job['url']}/{number}/v1", api_key_var="NO_KEY")
            episode = await environment.run_episode(tasks[task], ModelContext("policy", client))
            assert episode.ok, [episode.errors, *(trace.errors for trace in episode.traces)]
            rewards.append({trace.agent.name: trace.reward for trace in episode.traces})
    print(json.dumps(rewards))


asyncio.run(main(json.load(sys.stdin)))
