import contextlib
import logging
import os
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from olmo_core.train.callbacks import WandBCallback

from open_rl.callbacks.tracker import Tracker
from open_rl.errors import Stopped
from open_rl.files import cache_folder, read_jsonl, short_digest
from open_rl.secrecy import hidden, scrubbed, secrets_in

log = logging.getLogger(__name__)

_KILLED = 255  # The exit code that W&B itself reports for an interrupt.
_GROUPS_IN_TABLE = 2


@dataclass
class WandBTracker(WandBCallback, Tracker):
    """OLMo-core's callback, with one run across restarts and a table of samples."""

    label: ClassVar[str] = "Weights & Biases"
    priority: ClassVar[int] = -11

    cancel_tags: list[str] | None = None
    """Tags that cancel the run. Looking for them asks the service at every step, so there are none by default."""
    table_every: int = 10

    _run: Any = None

    def pre_train(self) -> None:
        self._run = None
        if not (self.enabled and self.is_leader):
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self.failing_softly():
            mode = os.environ.get("WANDB_MODE") or ("online" if self._has_key() else "offline")
            if mode == "offline" and not os.environ.get("WANDB_MODE"):
                log.warning(
                    "W&B finds no key, such as WANDB_API_KEY, so it logs offline. `wandb sync` uploads that later."
                )
            record = self.rl.checkpointer.record
            has_begun_offline = mode == "offline" and any(
                self.trainer.work_dir.glob(f"wandb/offline-run-*-{record.tracking_id}")
            )
            self._run = self._init(record.tracking_id, mode, "allow") if record.tracking_id else self._begin(mode)
            self._run_path = self._run.path
            if not has_begun_offline:
                self._catch_up()

    def _has_key(self) -> bool:
        """Whether W&B finds an API key. Without one, it would stop to ask for it."""
        return bool(self.wandb.login(prompt=False, verify=False))

    def _begin(self, mode: str) -> Any:
        """Starts a new run in W&B. It gets the id in WANDB_RUN_ID, unless another run has used that."""
        record = self.rl.checkpointer.record
        run = None
        if offered := os.environ.get("WANDB_RUN_ID"):
            # Offline, only our own notes can tell. Online, W&B also knows what other machines have used.
            if _claim(offered, record.run_id):
                with contextlib.suppress(self.wandb.errors.UsageError):
                    run = self._init(offered, mode, "never")
            if run is None:
                log.warning("WANDB_RUN_ID %s belongs to an earlier run, so this one gets an id of its own.", offered)
        run = run or self._init(record.run_id[:16], mode, "allow")
        record.tracking_id = run.id
        record.write(self.rl.folder.record)
        return run

    def _init(self, run_id: str, mode: str, resume: str) -> Any:
        # W&B records the command line with its other notes on the machine.
        command = " ".join(sys.argv)
        hides_command = scrubbed(command) != command or bool(secrets_in(sys.argv))
        return self.wandb.init(
            dir=self.trainer.work_dir.resolve(),  # Its service has a working folder of its own.
            id=run_id,
            resume=resume,
            mode=mode,
            config=hidden(self.config) if self.config else self.rl.checkpointer.record.identity.settings,
            settings=self.wandb.Settings(
                silent=True, console="off", init_timeout=60, finish_timeout=120, x_disable_meta=hides_command
            ),
            **{name: getattr(self, name) for name in ("project", "entity", "group", "name", "tags", "notes")},
        )

    def _catch_up(self) -> None:
        """Sends the steps that W&B lacks: what a kill kept from it, or all that came before a run's new start."""
        first = self._run.step
        for row in read_jsonl(self.rl.folder.metrics):
            if first <= row["step"] <= self.step:
                self._run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"])

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self._run:
            with self.failing_softly():
                self._run.log(metrics, step=step)

    def post_step(self) -> None:
        if not self._run:
            return
        with self.failing_softly():
            self.check_if_canceled()
            if self.step == 1 or self.is_due(self.table_every):
                self._log_samples()

    def _log_samples(self) -> None:
        rows = []
        for group in self.rl.data_loader.batch["groups"][:_GROUPS_IN_TABLE]:
            prompt = group.prompt.example.messages[-1]["content"]
            rows += [[self.step, prompt, sample.text, sample.score.reward] for sample in group.samples]
        table = self.wandb.Table(["step", "prompt", "completion", "reward"], rows)
        self._run.log({"samples": table}, step=self.step)

    def on_error(self, exc: BaseException) -> None:
        self.finalize(_exit_code(exc))

    def close(self) -> None:
        self.finalize(_exit_code(self.rl.halt.cause))

    def finalize(self, exit_code: int = 0) -> None:
        run = self._run
        self._run = None
        if run:
            with self.failing_softly():
                run.finish(exit_code=exit_code)


def _exit_code(cause: BaseException | None) -> int:
    if cause is None:
        return 0
    return _KILLED if isinstance(cause, Stopped) else 1


def _claim(tracking_id: str, run_id: str) -> bool:
    """Notes that this run uses the id. Returns False if another of this user's has done so first."""
    note = cache_folder() / "wandb_ids" / short_digest(tracking_id)
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        with note.open("x") as file:
            file.write(run_id)
    except FileExistsError:
        return note.read_text() == run_id
    except OSError as error:
        log.debug("Cannot note that %s is in use: %s", tracking_id, error)
    return True
