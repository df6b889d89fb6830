import logging
import re
import shlex
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar

import torch

from open_rl.algorithms.teacher import Teacher, TopTokensTeacher
from open_rl.callbacks.base import RunCallback
from open_rl.callbacks.gaming_watch import FLAT, HAS_RISEN, KINDS, Finding, GamingWatch
from open_rl.callbacks.split_watch import SplitWatch
from open_rl.data.settings import DEFAULT_TASK
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.files import read_jsonl, write_jsonl
from open_rl.types import Score

log = logging.getLogger(__name__)

_ABOUT_REWARDS = re.compile(r"reward|verif|judge|penalty")


@dataclass
class HealthCallback(RunCallback):
    """Warns, once for each, of the usual ways in which a run wastes its time."""

    priority: ClassVar[int] = -21

    window: int = 5
    """Steps over which a sign is averaged."""

    _recent: deque[dict[str, float]] = field(default_factory=deque)
    _all_zero: bool = False
    _first_entropy: float | None = None
    _warned: set[str] = field(default_factory=set)
    _split: SplitWatch | None = None
    _gaming: dict[str, GamingWatch] = field(default_factory=dict)
    """By task."""

    def state_dict(self) -> dict[str, Any]:
        return {"first_entropy": self._first_entropy, "given": self._warned}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_entropy = state_dict["first_entropy"]
        self._warned = state_dict["given"]

    def pre_train(self) -> None:
        settings = self.rl.settings
        has_own_engines = settings["vllm_num_engines"] and not settings["single_gpu_mode"]
        if has_own_engines and settings["async_steps"] and (gpus := torch.cuda.device_count()):
            self._split = SplitWatch(settings, gpus)
        if self.is_leader and (stored := read_jsonl(self.rl.folder.warnings)):
            # Later steps will be trained again.
            write_jsonl(self.rl.folder.warnings, [row for row in stored if row["step"] <= self.step])
        if self.is_leader:
            self._start_watching_for_gaming()

    def _start_watching_for_gaming(self) -> None:
        tasks = self.rl.data_loader.queue.tasks
        has_only_default_task = list(tasks) == [DEFAULT_TASK]
        producer = self.rl.data_loader.sampler.producer
        assert producer is not None
        warned_at = {row["name"]: row["step"] for row in read_jsonl(self.rl.folder.warnings)}
        for name, task in tasks.items():
            watch = GamingWatch(
                prefix="" if has_only_default_task else f"tasks/{name}/",
                eval_prefix="eval/" if has_only_default_task else f"eval/{name}/",
                eval_prompts=len(task.eval_prompts),
                worth=task.highest_reward,
                checkers=producer.scorer_of(name).likeliest_checkers,
            )
            for kind in KINDS:
                if _gaming_warning_name(name, kind) in warned_at:
                    watch.said[kind] = warned_at[_gaming_warning_name(name, kind)]
            self._gaming[name] = watch
        # Across an edit of the rewards, a rise is not the model's doing.
        edits = [change.step for change in self.rl.checkpointer.record.changes if _ABOUT_REWARDS.search(change.name)]
        for row in read_jsonl(self.rl.folder.metrics):
            if max(edits, default=-1) < row["step"] <= self.step:
                for watch in self._gaming.values():
                    watch.note(row["step"], row)

    def pre_step(self, batch: dict[str, Any]) -> None:
        if self.is_leader:
            scores = [sample.score for group in batch["groups"] for sample in group.samples]
            self._all_zero = {reward for score in scores for reward in score.every_reward} == {0}
            for group in batch["groups"]:
                for sample in group.samples:
                    self._gaming[group.prompt.task].unweighted |= _unweighted_functions(sample.score)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._watch_for_gaming(step, metrics)
        if "sampler/entropy" not in metrics or not self.is_leader:
            return
        self._watch_the_split(metrics)
        self._first_entropy = self._first_entropy or metrics["sampler/entropy"]
        self._recent = deque([*self._recent, {**metrics, "all_zero": self._all_zero}], max(1, self.window))
        # A short run gets its warnings at its end.
        if len(self._recent) >= min(self.window, self.trainer.max_steps or 0):
            for name, (is_true, warning) in self._signs().items():
                if is_true and name not in self._warned:
                    self._warned.add(name)
                    self._warn(name, warning)

    def _warn(self, name: str, text: str) -> None:
        """Logs a warning, and stores it for the report."""
        log.warning(text)
        others = [row for row in read_jsonl(self.rl.folder.warnings) if row["name"] != name]
        write_jsonl(self.rl.folder.warnings, [*others, {"step": self.step, "name": name, "text": text}])

    def _watch_for_gaming(self, step: int, metrics: dict[str, float]) -> None:
        for task, watch in self._gaming.items():
            watch.note(step, metrics)
            if finding := watch.finding(step):
                self._warn(_gaming_warning_name(task, finding.kind), self._gaming_warning(task, finding))

    def _gaming_warning(self, task: str, finding: Finding) -> str:
        whose, only = ("", []) if task == DEFAULT_TASK else (f" of the task {task}", ["--task", task])
        if finding.kind == HAS_RISEN:
            step = self._gaming[task].said[FLAT]
            return f"The warning of step {step} about the reward{whose} is taken back: {finding.text} since."
        command = shlex.join(["open-rl", "samples", str(self.rl.folder.path), *only, "--step", "last", "--wrong"])
        text = (
            f"The reward{whose} may be gamed: {finding.text} Read examples with `{command}` or in report.html, "
            "and try the reward with `open-rl audit`."
        )
        if finding.kind == FLAT:
            text += " An honest run can also earn a bonus first. If correctness rises later, this is taken back."
        return text

    def _watch_the_split(self, metrics: dict[str, float]) -> None:
        """Advises on the split of the GPUs, once for each start, since a resume may have changed the split."""
        engine = self.rl.engine
        if self._split and isinstance(engine, VLLMEngine) and engine.pool:
            idle_seconds = fmean(server.idle_seconds for server in engine.pool.servers)
            if advice := self._split.advice_after(metrics, idle_seconds):
                self._warn("split", advice)
                self._split = None

    def _mean(self, name: str, per: str | None = None) -> float:
        mean = fmean(row.get(name, 0.0) for row in self._recent)
        return mean / (self._mean(per) or 1.0) if per else mean

    def _signs(self) -> dict[str, tuple[bool, str]]:
        """Returns for each warning's name whether it applies now, and its text."""
        has_teacher = any(isinstance(each, Teacher | TopTokensTeacher) for each in self.rl.data_loader.estimators)
        all_zero = self._mean("all_zero") == 1 and not has_teacher
        filtered = self._mean("batch/filtered_prompts", per="batch/sampled_prompts")
        all_unscored = self._mean("val/unscored_rate") == 1
        cut_off = 1 - self._mean("val/stop_rate")
        entropy = self._mean("sampler/entropy")
        sampling = self._mean("time/trainer_waiting_for_data", per="time/total")
        scoring = self._mean("time/rewards", per="time/total")
        uses_vllm = self.rl.settings["engine"] == "vllm"
        faster = (
            "Raise async_steps or vllm_num_engines."
            if uses_vllm
            else "With GPUs to spare, try vllm_num_engines and async_steps."
        )
        harder = "Use prompts nearer the model's level, or raise num_samples_per_prompt_rollout"
        return {
            "zero": (
                all_zero,
                "Every reward is zero, so nothing is learned. Look at the samples in report.html, try the verifier or "
                "reward_fn with `open-rl score`, or raise response_length.",
            ),
            "filtered": (
                filtered > 0.75 and not (all_zero or all_unscored),
                f"Most groups ({filtered:.0%}) are filtered, because all their rewards are equal. "
                f"{harder}{'' if self.rl.data_loader.settings.active_sampling else ', or turn active_sampling on'}.",
            ),
            "idle": (
                not self._mean("batch/trained_tokens") and (all_unscored or filtered <= 0.75),
                "Nothing is trained on: every sample is unscored or masked. Check the reward with `open-rl score`, "
                "or with mask_truncated_completions raise response_length.",
            ),
            "cut off": (cut_off > 0.75, f"Most answers ({cut_off:.0%}) are cut off. Raise response_length."),
            "entropy": (
                entropy < 0.1 * (self._first_entropy or 0),
                f"Entropy is collapsing: from {self._first_entropy:.2g} to {entropy:.2g}, so samples hardly differ. "
                "Unless the task is solved by now, lower learning_rate or raise entropy_coef.",
            ),
            "sampling": (
                sampling > (0.5 if uses_vllm else 0.75),
                f"The trainer mostly ({sampling:.0%}) waits for samples. {faster}",
            ),
            "scoring": (
                scoring > 0.5,
                f"The trainer mostly ({scoring:.0%}) waits for rewards. Try reward_batch_size 1.",
            ),
        }


def _gaming_warning_name(task: str, kind: str) -> str:
    return f"gamed {task}: {kind}"


def _unweighted_functions(score: Score) -> set[str]:
    """Returns the reward functions of weight 0, which log a value of their own but have no share in the reward."""
    return {name for name, share in score.shares.items() if not share and score.metrics.get(f"{name}_reward")}
