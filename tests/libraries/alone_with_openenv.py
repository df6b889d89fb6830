"""Plays lists of actions with OpenEnv's own client, and prints each step's reward and observation."""

import json
import sys
import time

from openenv import GenericEnvClient

job = json.load(sys.stdin)
episodes = []
for actions in job["episodes"]:
    with GenericEnvClient(base_url=job["url"]).sync() as client:
        client.reset()
        steps = [client.step(action) for action in actions]
    episodes.append([{"reward": step.reward, "done": step.done, **step.observation} for step in steps])
    time.sleep(0.1)  # This client does not wait until the server has room again.
print(json.dumps(episodes))
