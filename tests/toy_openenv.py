"""A server of OpenEnv's protocol, for the tests that lack the library. `make test-libraries` has the real one."""

import contextlib
from types import SimpleNamespace

from aiohttp import web

from open_rl.processes.event_loop import EventLoop

MOVE = {"title": "Move", "properties": {"metadata": {}, "steps": {"type": "integer"}}, "required": ["steps"]}
TOOL = {"name": "walk", "description": "Walks on.", "input_schema": MOVE}


def error(code):
    return {"type": "error", "data": {"code": code, "message": code.lower()}}


def observation(fields, reward=None, done=False):
    return {"type": "observation", "data": {"observation": fields, "reward": reward, "done": done}}


@contextlib.contextmanager
def walk_server(capacity=1, has_tools=False, heartbeat=None):
    """Walk to 3. Each move costs 0.25, and arriving gives 1. It hangs up at as many moves as `server.drops` says."""
    server = SimpleNamespace(sessions=0, resets=[], drops=0, url=None)

    def answer(kind, data, walker):
        if kind == "state":
            return {"type": "state", "data": {}}
        if kind == "reset":
            server.resets.append(data)
            return observation({"metadata": {"task": "Walk."}} if has_tools else {"at": 0, "metadata": {"goal": 3}})
        if data.get("type") == "list_tools":
            return observation({"tools": [TOOL]})
        steps = (data["arguments"] if has_tools else data).get("steps")
        if not isinstance(steps, int):
            refusal = {"result": None, "error": {"error_type": "invalid_args", "message": "steps is a number"}}
            return observation(refusal) if has_tools else error("VALIDATION_ERROR")
        walker.at += steps
        result = {"result": {"content": [{"type": "text", "text": f"at {walker.at}"}]}, "error": None}
        return observation(result if has_tools else {"at": walker.at}, 1 if walker.at == 3 else -0.25, walker.at == 3)

    async def session(request):
        socket = web.WebSocketResponse(heartbeat=heartbeat)
        await socket.prepare(request)
        if server.sessions == capacity:
            await socket.send_json(error("CAPACITY_REACHED"))
            return socket
        server.sessions += 1
        walker = SimpleNamespace(at=0)
        async for message in socket:
            if message.type is not web.WSMsgType.TEXT or (content := message.json())["type"] == "close":
                break
            if content["type"] == "step" and server.drops:
                server.drops -= 1
                break
            await socket.send_json(answer(content["type"], content.get("data"), walker))
        server.sessions -= 1
        return socket

    async def schema(request):
        return web.json_response({"action": {"title": "CallToolAction"} if has_tools else MOVE})

    application = web.Application()
    application.add_routes([web.get("/ws", session), web.get("/schema", schema)])
    runner = web.AppRunner(application, handle_signals=False, shutdown_timeout=0.1)
    loop = EventLoop("walk server")
    try:
        loop.run(runner.setup()).result()
        loop.run(web.TCPSite(runner, "127.0.0.1", 0).start()).result()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        loop.close(runner.cleanup())
