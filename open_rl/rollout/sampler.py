"""Turns prompts into groups of scored samples. Each sample is handed to the scorer as it finishes."""

import concurrent.futures
import functools
import hashlib
from concurrent.futures import Future
from dataclasses import dataclass

from olmo_core.distributed.utils import all_gather_object, get_rank
from transformers import PreTrainedTokenizerBase

from open_rl.data.prompts import Prompt
from open_rl.errors import InputError, RunError
from open_rl.rewards.outcome import Score
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.settings import LARGEST_REWARD
from open_rl.rollout.engine import Completion, Engine, Request, Sampling
from open_rl.support.display import Task
from open_rl.support.halt import Halt, Interrupted
from open_rl.support.stopwatch import Stopwatch

_POLL_SECONDS = 0.2


@dataclass
class Sample:
    completion: Completion
    text: str
    score: Score


@dataclass
class Group:
    prompt: Prompt
    policy_step: int
    """The step of the newest weights when the group was asked for."""
    samples: list[Sample]

    def began_at(self, sample: Sample) -> int:
        return self.policy_step if sample.completion.policy_step is None else sample.completion.policy_step


def sample_seed(run_seed: int, epoch: int, row: int, number: int) -> int:
    """Depends on what is sampled, and not on batching, rank count or restarts."""
    return int.from_bytes(hashlib.sha256(f"{run_seed} {epoch} {row} {number}".encode()).digest()[:8]) >> 1


def _too_large_a_reward(groups: list[Group]) -> RunError | None:
    for group in groups:
        for sample in group.samples:
            if not abs(sample.score.reward or 0) <= LARGEST_REWARD:
                return RunError(
                    f"A sample of {group.prompt.source} got the reward {sample.score.reward:g}, and float32 allows "
                    f"{LARGEST_REWARD:g}. Its terms: {sample.score.metrics}. Scale reward_fn or reward_weights down."
                )
    return None


class PendingGroup:
    def __init__(self, sampler: "Sampler", prompt: Prompt, seeds: list[int], sampling: Sampling, step: int) -> None:
        self.requests = [Request(prompt.tokens, seed) for seed in seeds]
        self.scores = sampler.scorer.start_group(prompt.example, len(seeds))
        self.sampled: list[Future[str]] = [Future() for _ in seeds]
        """Each sample's text."""
        self._sampler, self._prompt, self._sampling, self._step = sampler, prompt, sampling, step
        for index, request in enumerate(self.requests):
            request.result.add_done_callback(functools.partial(self._on_sample, index))

    def _on_sample(self, index: int, result: Future[Completion]) -> None:
        self._sampler.advance()
        try:
            tokens = result.result().tokens
            bare = tokens[:-1] if tokens[-1] in self._sampling.stop_ids else tokens
            text = str(self._sampler.tokenizer.decode(bare, skip_special_tokens=True))
            self.scores.add(index, text, tokens)
            self.sampled[index].set_result(text)
        except Exception as error:  # Raised where the group is awaited; a callback's own error would be lost.
            self.sampled[index].set_exception(error)

    def result(self) -> Group:
        parts = zip(self.requests, self.sampled, self.scores.result.result(), strict=True)
        return Group(
            self._prompt,
            self._step,
            [Sample(request.result.result(), text.result(), score) for request, text, score in parts],
        )


class Sampler:
    def __init__(
        self, engine: Engine, tokenizer: PreTrainedTokenizerBase, scorer: Scorer, halt: Halt, seed: int
    ) -> None:
        self.engine, self.tokenizer, self.scorer, self.halt, self.seed = engine, tokenizer, scorer, halt, seed
        self.task: Task | None = None

    def advance(self) -> None:
        if task := self.task:
            task.advance()

    def start(
        self, prompts: list[tuple[int, Prompt]], size: int, sampling: Sampling, step: int
    ) -> list[PendingGroup | None]:
        """Starts a group of `size` samples for each (epoch, prompt). None stands for one that another rank samples."""
        groups: list[PendingGroup | None] = [None] * len(prompts)
        for index, (epoch, prompt) in enumerate(prompts):
            if index % self.engine.sampling_ranks == get_rank():
                seeds = [sample_seed(self.seed, epoch, prompt.row, number) for number in range(size)]
                groups[index] = PendingGroup(self, prompt, seeds, sampling, step)
        try:
            self.engine.submit([request for group in groups if group for request in group.requests], sampling)
        except RunError as error:
            self.halt.request(error)
        return groups

    def collect(self, pending: list[PendingGroup | None], stopwatch: Stopwatch) -> list[Group]:
        """Every rank gets every group. Raises `Interrupted` if the run is halting, as it is once sampling fails."""
        own = [group for group in pending if group]
        with stopwatch.measure("trainer_waiting_for_data"):
            self._wait([text for group in own for text in group.sampled])
        with stopwatch.measure("rewards"):
            self._wait([group.scores.result for group in own])
        by_rank = all_gather_object([group.result() if group else None for group in pending])
        return [next(filter(None, versions)) for versions in zip(*by_rank, strict=True)]

    def refuse_failures(self, groups: list[Group]) -> None:
        """Halts the run if scoring failed too often, or gave too much. Every rank has the same groups."""
        scores = [sample.score for group in groups for sample in group.samples]
        if error := self.scorer.too_many_failures(scores) or _too_large_a_reward(groups):
            self.halt.request(error)
            self.halt.agree()
            raise Interrupted

    def _wait(self, futures: list[Future]) -> None:
        """The ranks meet after each poll, so that a long wait times out no collective and a halt reaches all."""
        while True:
            done, rest = concurrent.futures.wait(futures, _POLL_SECONDS, concurrent.futures.FIRST_EXCEPTION)
            futures = list(rest)
            try:
                for future in done:
                    future.result()
            except (InputError, RunError) as error:
                self.halt.request(error)
            if self.halt.agree():
                raise Interrupted
            waiting, starved = zip(*all_gather_object((bool(futures), self.engine.is_starved)), strict=True)
            if not any(waiting):
                return
            if any(starved):
                self.engine.revive()
