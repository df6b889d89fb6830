"""The memory of the processes that run agents on the `openai` client, with all episodes under way at once.

python -m benchmarks.worker_memory

It is the sum of their proportional set sizes (PSS), so a page that several share counts once. The endpoint is a
stand-in, which holds back each agent's second turn until all have asked for theirs.
"""

import asyncio
import contextlib
from pathlib import Path

import psutil
from aiohttp import web

from open_rl.environments.settings import EpisodeSettings
from open_rl.environments.toolbox import Toolbox

AGENTS = Path(__file__).with_name("memory_agents.py")
REPLY = {
    "id": "1",
    "object": "chat.completion",
    "created": 0,
    "model": "policy",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "So. " * 100}}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
}


def pool_memory():
    """Returns the bytes and the number of the pool's processes, its hosts included."""
    children = psutil.Process().children(recursive=True)
    running = [each for each in children if each.status() != psutil.STATUS_ZOMBIE]
    processes = [each for each in running if "open_rl.processes.host" in each.cmdline()]
    return sum(each.memory_full_info().pss for each in processes), len(processes)


async def measure(toolbox, episodes):
    all_have_asked = asyncio.Barrier(episodes)
    measured = []

    async def complete(request):
        if len((await request.json())["messages"]) > 1:
            await all_have_asked.wait()
            if not measured:
                measured.append(pool_memory())
        return web.json_response(REPLY)

    async def play(number):
        async with toolbox.workers.lend_to_agent(is_replay=False) as worker:
            assert await worker.ask("run_agent", {}, url, f"key-{number:06}", number, seconds=None) == (1, {})

    application = web.Application()
    application.add_routes([web.post("/v1/chat/completions", complete)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        await asyncio.gather(*map(play, range(episodes)))
    finally:
        await runner.cleanup()
    return measured[0]


def workers(cases=(("plain", 128), ("concurrent", 128), ("concurrent", 1024))):
    for agent, episodes in cases:
        with contextlib.closing(Toolbox(EpisodeSettings(agent_fn=f"{AGENTS}:{agent}"))) as toolbox:
            size, processes = asyncio.run(measure(toolbox, episodes))
        kind = "async" if agent == "concurrent" else "plain"
        print(f"{episodes} {kind} agents at once: {size / 2**30:.2f} GiB in {processes} processes,", end=" ")
        print(f"or {size / episodes / 2**20:.1f} MiB each")


if __name__ == "__main__":
    workers()
