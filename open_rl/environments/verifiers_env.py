"""An environment of the `verifiers` library. It plays as an agent does, against our endpoint.

The library cannot be installed beside us, so `verifiers_bridge.py` runs it in one process under `environment_python`.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from open_rl.environments.proxies import no_proxy_variables
from open_rl.environments.settings import TASK_INDEX, VERIFIERS, EpisodeSettings
from open_rl.errors import InputError
from open_rl.secrecy import scrubbed

_SCRIPT = Path(__file__).with_name("verifiers_bridge.py")
_CLOSING_SECONDS = 15
_LONGEST_REPLY = 2**26


class EpisodeError(Exception):
    """The library could not finish an episode. `suspects.py` reads from the status whose failure that is."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class Bridge:
    """The script's process. It ends when its input is closed, and so also when we are killed."""

    def __init__(self, settings: EpisodeSettings, socket: str | None = None) -> None:
        """Returns once it has loaded the environment. With a `socket`, it serves episodes there."""
        name = settings.environment_factory
        python = os.path.expanduser(settings.environment_python or sys.executable)
        job = {"taskset": name.removeprefix(VERIFIERS), "config": settings.environment_kwargs, "socket": socket}
        with tempfile.TemporaryFile() as output:
            try:
                self._process = subprocess.Popen(
                    [python, "-P", str(_SCRIPT)],  # With -P, our modules beside it hide none of its libraries.
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    env=_variables_for(python),
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"environment_python {python} cannot be run: {error.strerror}. Mend it.") from None
            try:
                answer = self._hand_over(job)
                if not answer:
                    output.seek(0)
                    said = output.read()[-1000:].decode(errors="replace").strip()
                    answer = {"refusal": f"{python}, which must be Python 3.11 or later, has ended: {said}"}
                if "refusal" in answer:
                    raise InputError(scrubbed(f"{name} cannot be used. {answer['refusal']}"))
            except BaseException:
                self.close()
                raise
        self.tasks: list[str] = answer["tasks"]
        """A digest of each."""

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process.stdout.close()

    def _hand_over(self, job: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(job).encode() + b"\n")
            self._process.stdin.flush()
        return json.loads(self._process.stdout.readline() or "{}")


def _variables_for(python: str) -> dict[str, str]:
    """Returns the variables that activate this Python's virtual environment, with the working folder importable."""
    variables = dict(os.environ)
    if folder := os.path.dirname(python):
        variables["PATH"] = os.pathsep.join([os.path.abspath(folder), variables.get("PATH", "")])
    # Its tool servers start in other folders.
    modules = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), "."]
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, modules))
    return variables | no_proxy_variables("127.0.0.1", "localhost")


async def play_a_task(socket: str, row: dict[str, Any], base_url: str, api_key: str) -> dict[str, Any]:
    """The `agent_fn`, once it has been given the bridge's socket. Hanging up ends the episode there."""
    reader, writer = await asyncio.open_unix_connection(socket, limit=_LONGEST_REPLY)
    with contextlib.closing(writer):
        request = {"task": int(row[TASK_INDEX]), "base_url": base_url, "api_key": api_key}
        writer.write(json.dumps(request).encode() + b"\n")
        line = await reader.readline()
    if not line:
        raise EpisodeError("the process of environment_python has ended", 500)
    reply = json.loads(line)
    if "error" in reply:
        raise EpisodeError(reply["error"], reply["status"])
    return reply["result"]
