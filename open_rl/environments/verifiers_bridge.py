"""A script that plays a `verifiers` environment. It runs under `environment_python`, and imports nothing of ours.

Its first line of input is the job, as JSON. It answers with one line: the tasks, or why it refuses. If the job names a
socket, it then serves one episode on each connection, with a line of JSON each way, until its input ends.
"""

import asyncio
import contextlib
import importlib.metadata
import inspect
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

RELEASE = "0.4"
_TASKS_OF_AN_ENDLESS_SET = 10_000
_CLOSING_SECONDS = 10
_NO_ADDRESS = "unset://give-this-client-a-base-url"
"""No client can connect to this."""
_ERRORS_OF_THE_MACHINERY = ("SandboxError", "ToolsetError", "InterceptionError", "TunnelError")

Json = dict[str, Any]


class Refused(Exception):
    """The user must change something. The message says what."""


# Hosted services and the model's code


def close_the_default_addresses(given: Json) -> None:
    """Keeps hosted services out of reach of clients that an environment builds itself, which no config shows."""
    for name in ("PRIME_INFERENCE_URL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        os.environ.setdefault(name, _NO_ADDRESS)
    if '"type": "prime"' not in json.dumps(given):  # Else the user has chosen those sandboxes or that tunnel.
        os.environ["PRIME_API_BASE_URL"] = _NO_ADDRESS
    os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")

    from verifiers.v1.judges.decision import DecisionJudgeConfig

    # This one reads no variable.
    DecisionJudgeConfig.model_fields["base_url"].default = _NO_ADDRESS
    DecisionJudgeConfig.model_rebuild(force=True)


def local_config(taskset: str, given: Json) -> Any:
    """Returns the environment's config. Each seat that the user has left alone is local, and plays our model."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.loaders import default_harness_id, resolve_env_config

    def resolved(values: Json) -> Any:
        return resolve_env_config(json.loads(json.dumps(values)))  # It changes what it is given.

    values = {**given, "taskset": {**given.get("taskset", {}), "id": taskset}}
    seats = agent_config_fields(resolved(values))
    for name, seat in seats.items():
        ours: Json = {}
        if seat.runtime.type == "prime":
            ours["runtime"] = {"type": "subprocess"}
        if seat.harness is None and default_harness_id(taskset) == "bash":
            ours["harness"] = {"id": "null"}  # A plain conversation, with the task's own tools.
        values[name] = ours | given.get(name, {})
        if seat.client is None:
            if seat.model is not None:
                raise Refused(
                    f"Its seat {name} is played by the model {seat.model}. Give {name}.client.base_url in "
                    f"environment_kwargs, or set {name}.model to null for the model that is trained."
                )
            values[name]["model"] = name if len(seats) > 1 else "policy"  # A request's model names its role.
    return resolved(values)


def refuse_hosted_defaults(config: Any, given: Json) -> None:
    """Refuses a hosted service that the user has not named."""
    from verifiers.v1.clients import BaseClientConfig
    from verifiers.v1.runtimes import runtime_is_local

    for path, part in _parts_of(config, ()):
        place = ".".join(map(str, path))
        if isinstance(part, BaseClientConfig) and not _is_given(given, (*path, "base_url")):
            raise Refused(
                f"Its {place} would call a hosted model. Give {place}.base_url and .api_key_var in environment_kwargs."
            )
        if path and path[-1] == "runtime" and not runtime_is_local(part):
            if not _is_given(given, (*path, "type")):
                raise Refused(
                    f"Its {place} is the hosted service {part.type}. Give {place}.type in environment_kwargs."
                )
            if part.type != "prime" and "interception" not in given:
                raise Refused(
                    f"Its {place} would be reached through a hosted tunnel. Give interception in environment_kwargs."
                )


def refuse_unconfined_code(environment: Any, task: Any, given: Json) -> None:
    """Refuses to run programs in the runtime `subprocess`, which confines nothing, unless the user has chosen it."""
    from verifiers.v1.utils.loaders import load_harness

    hooks = [hook for kind in ("reward", "metric", "stop") for hook in task.hooks(kind)]
    hooks += [vars(kind)[name] for kind in type(task).__mro__ for name in ("setup", "finalize") if _owns(kind, name)]
    uses_runtime = task.NEEDS_CONTAINER or any("runtime" in inspect.signature(hook).parameters for hook in hooks)
    for name, harness in environment.config.agent_harnesses().items():
        is_unconfined = getattr(environment.config, name).runtime.type == "subprocess"
        runs_programs = uses_runtime or load_harness(harness).EXECUTES_CODE
        if is_unconfined and runs_programs and not _is_given(given, (name, "runtime", "type")):
            raise Refused(
                f"It runs programs for its seat {name}, perhaps the model's. Say where in environment_kwargs: "
                f'{{"{name}": {{"runtime": {{"type": "docker"}}}}}}, or "subprocess", which confines nothing.'
            )


def _owns(kind: type, method: str) -> bool:
    return method in vars(kind) and kind.__module__ != "verifiers.v1.task"


def _parts_of(value: Any, path: tuple) -> Iterator[tuple[tuple, Any]]:
    """Yields every config within a config, with the keys that lead to it."""
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        yield path, value
        for name, part in value:
            yield from _parts_of(part, (*path, name))
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts_of(part, (*path, key))


def _is_given(given: Any, path: tuple) -> bool:
    try:
        for key in path:
            given = given[key]
    except (LookupError, TypeError):
        return False
    return given is not None


# Changes within the library, which are why only one release of it is accepted


def install_nothing_unasked() -> None:
    """Keeps the library from fetching `uv` from the web, and its chat program's packages, which it has already."""
    from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
    from verifiers.v1.runtimes import SubprocessRuntime

    prepare_with_uv = SubprocessRuntime.prepare_uv_script

    async def prepare(runtime: Any, script: str | bytes, *arguments: Any, **options: Any) -> list[str]:
        if script == CHAT_PROGRAM_SOURCE:
            await runtime.write(".chat_program.py", CHAT_PROGRAM_SOURCE.encode())
            return [sys.executable, "-I", str(runtime.workdir / ".chat_program.py")]
        if not shutil.which("uv"):
            raise RuntimeError("this environment runs a script with uv. Install uv for environment_python")
        return await prepare_with_uv(runtime, script, *arguments, **options)

    SubprocessRuntime.prepare_uv_script = prepare


class EpisodeClients:
    """Opens a client for each episode's key, and closes it after. The library would keep all open until it ends."""

    def __init__(self) -> None:
        from verifiers.v1.interception import InterceptionServer

        self._clients: dict[str, Any] = {}
        self._numbers = itertools.count()
        shared_client = InterceptionServer._client

        def client_for(server: Any, config: Any) -> Any:
            return self._clients.get(config.api_key_var) or shared_client(server, config)

        InterceptionServer._client = client_for

    @contextlib.asynccontextmanager
    async def open(self, base_url: str, api_key: str) -> Any:
        """Yields the client's config."""
        from verifiers.v1.clients import EvalClientConfig, resolve_client

        variable = f"OPEN_RL_API_KEY_{next(self._numbers)}"  # The library hides such names from what it starts.
        os.environ[variable] = api_key
        config = EvalClientConfig(base_url=base_url, api_key_var=variable)
        self._clients[variable] = resolve_client(config)
        try:
            yield config
        finally:
            del os.environ[variable]
            await self._clients.pop(variable).close()


# Episodes


class Player:
    """The environment and its tasks."""

    def __init__(self, taskset: str, given: Json) -> None:
        close_the_default_addresses(given)

        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils.loaders import load_environment

        config = local_config(taskset, given)
        refuse_hosted_defaults(config, given)
        install_nothing_unasked()
        random.seed(0)  # A task must have the same number at every start.
        self.environment = load_environment(config)
        most = None if self.environment.taskset.bounded else _TASKS_OF_AN_ENDLESS_SET
        self.tasks = list(itertools.islice(self.environment.taskset, most))
        if not self.tasks:
            raise Refused("It has no tasks.")
        refuse_unconfined_code(self.environment, self.tasks[0], given)
        seats = agent_config_fields(config)
        self._our_seats = [name for name, seat in seats.items() if seat.client is None]
        if not self._our_seats:
            raise Refused("Every seat has a client of its own. Leave one to the model that is trained.")
        self._has_roles = len(seats) > 1
        self._clients = EpisodeClients()

    async def play(self, task: int, base_url: str, api_key: str) -> Json:
        from verifiers.v1.clients import ModelContext

        async with self._clients.open(base_url, api_key) as client:
            episode = await self.environment.run_episode(self.tasks[task], ModelContext("policy", client))
        if not self.environment.complete(episode):  # It would still have a reward, of 0.
            return failure_of(episode)
        return {"result": result_of(episode, self._our_seats, self._has_roles)}


def result_of(episode: Any, seats: list[str], has_roles: bool) -> Json:
    """Returns what an `agent_fn` would. A seat that has played several times gets the mean."""
    rewards: dict[str, list[float]] = {seat: [] for seat in seats}
    numbers = defaultdict(list)
    for trace in episode.traces:
        seat = trace.agent.name if has_roles else seats[0]
        if seat in rewards and trace.agent.trainable and trace.ok:
            rewards[seat].append(trace.reward)
        terms = {f"reward_{name}": term.score for name, term in trace.rewards.items() if term is not None}
        for name, number in (trace.metrics | terms).items():
            if number is not None:
                numbers[f"{seat}_{name}" if has_roles else name].append(number)
    metrics = {name: statistics.fmean(own) for name, own in numbers.items() if name not in ("score", "reward", "roles")}
    means = {seat: statistics.fmean(own) if own else None for seat, own in rewards.items()}
    return metrics | ({"roles": means} if has_roles else {"score": means[seats[0]]})


def failure_of(episode: Any) -> Json:
    """Returns an episode's error. Its status says whose it is: under 500 the model's, 503 machinery's, 500 either's."""
    # A seat's error comes first, since the episode's own is often just its consequence.
    errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
    if not errors:
        return {"error": "the episode is not complete", "status": 500}
    error = errors[0]
    status = 503 if error.type in _ERRORS_OF_THE_MACHINERY else error.status_code or 500
    return {"error": f"{error.type}: {error.message}", "status": status}


async def serve(player: Player, socket: str, say_ready: Any, has_to_end: threading.Event) -> None:
    episodes: set[asyncio.Task] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            episode = asyncio.create_task(player.play(**json.loads(await reader.readline())))
            episodes.add(episode)
            episode.add_done_callback(episodes.discard)
            given_up = asyncio.create_task(reader.read())
            await asyncio.wait([episode, given_up], return_when=asyncio.FIRST_COMPLETED)
            given_up.cancel()
            if episode.cancel() or episode.cancelled():
                return
            error = episode.exception()
            reply = {"error": "".join(traceback.format_exception(error)), "status": 500} if error else episode.result()
            writer.write(json.dumps(reply).encode() + b"\n")

    async with player.environment.serving():
        server = await asyncio.start_unix_server(answer, socket, backlog=4096)
        say_ready()
        await asyncio.to_thread(has_to_end.wait)
        server.close()
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)


def check_release() -> None:
    try:
        release = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        release = None
    if release is None or not release.startswith(f"{RELEASE}."):
        raise Refused(
            f"It needs verifiers {RELEASE}, and {sys.executable} has {release or 'none'}. Install that and the "
            "environment in a virtual environment of their own, and give its Python as environment_python."
        )


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the environment prints must not pass for our answer.
    job = json.loads(sys.stdin.readline())
    has_to_end = threading.Event()

    def say(**answer: Any) -> None:
        print(json.dumps(answer), file=answers, flush=True)

    def end_with_the_trainer() -> None:
        """The system closes our input even if the trainer is killed. We then end what the library has started."""
        os.read(0, 1)
        has_to_end.set()
        signal.alarm(_CLOSING_SECONDS)

    threading.Thread(target=end_with_the_trainer, daemon=True).start()
    try:
        check_release()
        player = Player(job["taskset"], job["config"])
        tasks = [task.hash for task in player.tasks]
        if job["socket"]:
            asyncio.run(serve(player, job["socket"], lambda: say(tasks=tasks), has_to_end))
        else:
            say(tasks=tasks)
    except Refused as error:
        say(refusal=str(error))
    except Exception as error:
        say(refusal=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
