"""Runs your command on each new export, for example to launch an eval job."""

import logging
import re
import shlex
import shutil
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from open_rl import InputError
from open_rl.callbacks.base import RunCallback

log = logging.getLogger(__name__)


@dataclass
class OnExport(RunCallback):
    """The command runs beside training, with no shell. Its output goes to on_export.log, and a failure is a warning."""

    priority: ClassVar[int] = 18  # After the export, and before the checkpointer.

    command: str
    """In it, {model} becomes the export's folder, {step} its step and {run_name} the run's name."""
    timeout: float = 600.0
    """Seconds that the end of the run waits for commands. Those that take longer are left running."""

    _last_step: int = 0
    _running: list[subprocess.Popen] = field(default_factory=list)

    def post_attach(self) -> None:
        self._last_step = 0
        words = shlex.split(self.command)
        if self.is_leader and not (words and shutil.which(words[0])):
            raise InputError(f"OnExport cannot find the program in {self.command!r}. Give its path.")

    def state_dict(self) -> dict[str, Any]:
        return {"last_step": self._last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last_step = state_dict["last_step"]

    def pre_train(self) -> None:
        if "hf_export" not in self.trainer.callbacks:
            raise InputError("OnExport has nothing to run on while hf_export is switched off. Remove one of the two.")
        self.post_step()  # A resume may have made up for an export.

    def post_step(self) -> None:
        self._report_failures()
        folder = self.rl.folder.model_steps / f"step{self.step}"
        if self.step > self._last_step and folder.is_dir():
            self._last_step = self.step
            self._start(folder)

    def post_train(self) -> None:
        if not self.rl.halt.agreed:
            self._start(self.rl.folder.model)

    def close(self) -> None:
        patience = 0 if self.rl.halt.agreed else self.timeout  # A preemption does not wait.
        deadline = time.monotonic() + patience
        for process in self._running:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                log.warning("%s is still running, as process %d.", process.args, process.pid)
        self._report_failures()
        self._running = []

    def _start(self, model: Path) -> None:
        if not self.is_leader:
            return
        name = self.rl.settings["run_name"] or self.rl.settings["exp_name"]
        values = {"{model}": str(model.resolve()), "{step}": str(self.step), "{run_name}": name}
        words = [
            re.sub(r"\{\w+\}", lambda found: values.get(found[0], found[0]), word) for word in shlex.split(self.command)
        ]
        try:
            with (self.rl.folder.path / "on_export.log").open("ab") as output:
                self._running.append(subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output))
        except OSError as error:
            log.warning("%s could not start: %s.", words, error)

    def _report_failures(self) -> None:
        for process in [each for each in self._running if each.poll() is not None]:
            self._running.remove(process)
            if process.returncode:
                log.warning("%s ended with status %d. See on_export.log.", process.args, process.returncode)
