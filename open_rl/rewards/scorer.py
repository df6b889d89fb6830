"""Scores samples as they arrive: with the row's verifiers, the user's functions, a reward model and a judge."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from open_rl.data.columns import Example
from open_rl.processes.retrying import PAUSES
from open_rl.rewards.checkers import counts_as_correct, likeliest_checkers, possible_checkers
from open_rl.rewards.code import CodeTask
from open_rl.rewards.code_prover import Prover
from open_rl.rewards.failure_reward import give_failure_rewards
from open_rl.rewards.failures import Failures, as_wrong, has_failed, with_failure
from open_rl.rewards.interface import Reward
from open_rl.rewards.loaded import RewardRecipe, Verification
from open_rl.rewards.model import check_reward_model, reward_model_class
from open_rl.rewards.outcome import Outcome
from open_rl.rewards.retries import RetriedFunction, RetriedVerifier
from open_rl.rewards.selection import Check, VerifierChoice
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import JUDGED, RUN_CODE, loose_think_answer_format, think_answer_format
from open_rl.rewards.workers import RewardWorkers, start_workers
from open_rl.types import Sample, Score

if TYPE_CHECKING:
    from open_rl.rewards.judge import Judge

_MOST_SANDBOXES = 64


class EpisodeRewards(NamedTuple):
    """What a run's episodes bring to their scoring."""

    has_environments: bool = False
    rewards_every_row: bool = False


_NO_EPISODES = EpisodeRewards()


@dataclass
class Part:
    """One term of a sample's reward."""

    name: str
    weight: float
    reward: Reward
    batch_size: int | None = 1
    """How many samples it is given at once. None is the whole group."""
    is_verifier: bool = False


class Scorer:
    """Adds up the run's rewards for each sample."""

    def __init__(
        self,
        settings: RewardSettings,
        choice: VerifierChoice,
        example: Example | None,
        load_model: bool = True,
        episodes: EpisodeRewards = _NO_EPISODES,
    ) -> None:
        """Starts the rewards' workers. `example` is a row to check the functions' parameters against.

        Without `load_model`, the reward model and the sandbox are left out, as the run may be for another machine.
        """
        self.settings = settings
        self._choice = choice
        self._example = example
        self._episodes_give_rewards = episodes.rewards_every_row
        self.judge: Judge | None = None
        self.failures = Failures(settings, has_judge=bool(choice.used.intersection(JUDGED)))
        if settings.reward_model_path:
            check_reward_model(settings.reward_model_path)
        self._own_parts: list[Part] = []
        with contextlib.ExitStack() as self._stack:
            recipe = RewardRecipe(
                functions=settings.reward_fn,
                keywords=settings.reward_kwargs,
                example=example,
                has_environments=episodes.has_environments,
                verifiers=sorted(choice.used),
            )
            self._workers = self._start(recipe, settings.reward_timeout, settings.reward_workers)
            functions = self._add_functions()
            self._possible_checkers = possible_checkers(functions, example.columns if example else ())
            self.likeliest_checkers = likeliest_checkers(functions)
            self._code_workers = self._workers
            self.prover: Prover | None = None
            if load_model:
                self.start_reward_model()
                self.start_code_workers()
            if choice.used.intersection(JUDGED):
                from open_rl.rewards import judge

                self.judge = judge.Judge(settings)
            if load_model:
                self.probe_judge()
            self._stack = self._stack.pop_all()

    @property
    def weights(self) -> dict[str, float]:
        """What the settings multiply the reward's terms with, by their names."""
        settings = self.settings
        weights = dict.fromkeys(self._choice.used, settings.verification_reward)
        weights["overlong"] = settings.overlong_penalty_factor
        if settings.additive_format_reward:
            weights["r1_format"] = settings.r1_style_format_reward
        return weights | {part.name: part.weight for part in self._own_parts}

    def close(self) -> None:
        self._stack.close()

    def _start(self, recipe: RewardRecipe, timeout: float | None, most_workers: int | None) -> RewardWorkers:
        return self._stack.enter_context(contextlib.closing(start_workers(recipe, timeout, most_workers)))

    def _add_functions(self) -> dict[str, tuple[str, ...]]:
        """Adds a term for each of the user's functions. Returns their parameters, by the names of those terms."""
        settings = self.settings
        functions = {}
        names = [function.name for function in self._workers.functions]
        for number, (name, is_batched, parameters) in enumerate(self._workers.functions):
            weight = settings.reward_weights[number] if settings.reward_weights else 1.0
            label = name if names.count(name) == 1 and name not in self._choice.used else f"{name}_{number + 1}"
            batch_size = settings.reward_batch_size if is_batched else 1
            self._own_parts.append(Part(label, weight, RetriedFunction(self._workers, number), batch_size))
            functions[label] = parameters
        return functions

    def start_reward_model(self) -> None:
        """Loads the reward model in a worker of its own, if the run has one."""
        if not self.settings.reward_model_path:
            return
        model = reward_model_class(self.settings.reward_model_path, self.settings.reward_model_device)
        workers = self._start(RewardRecipe(functions=[model]), self.settings.reward_timeout, most_workers=1)
        self._own_parts.append(Part("reward_model", 1.0, RetriedFunction(workers, 0)))

    def start_code_workers(self) -> None:
        """Starts the workers that run programs, if any row is checked that way."""
        if not self._choice.used.intersection(RUN_CODE):
            return
        settings = self.settings
        most_workers = settings.reward_workers
        if settings.code_api_url and most_workers != 0:
            most_workers = settings.code_api_concurrency
        elif most_workers is None:  # A local program needs a core.
            most_workers = min(os.cpu_count() or 1, _MOST_SANDBOXES)
        # The other settings may hold functions that cannot be sent to a worker.
        recipe = RewardRecipe(code=RewardSettings(**settings.code_settings()))
        self._code_workers = self._start(recipe, timeout=None, most_workers=most_workers)  # Each test has its own.
        self.prover = Prover(settings, self._choice, self._code_workers)

    def probe_judge(self) -> None:
        """Has the judge grade a trial response, if any row is judged."""
        if self.judge:
            self.judge.probe(self._choice.used, self._example)

    def judge_calls(self, example: Example, texts: list[str]) -> int:
        """Returns how many requests the judge gets for these answers, if none fails."""
        if self.judge is None:
            return 0
        judged = [check for check in self._choice.checks(example) if check.verifier in JUDGED]
        return sum(self.judge.calls(check.label, check.truth, example, texts) for check in judged)

    async def score(
        self, example: Example, episodes: Sequence[Awaitable[Sample]], with_judge: bool = True
    ) -> list[Score]:
        """Scores one group. Each term starts as soon as its samples are there, while the others are still sampled.

        The episodes are awaited more than once, so they must be tasks or futures. A sample that has failed through
        the model's fault has its final reward only after `give_failure_rewards`.
        """

        async def score_batch(part: Part, batch: Sequence[Awaitable[Sample]]) -> list[Outcome]:
            samples = [await episode for episode in batch]
            finished = [sample for sample in samples if not has_failed(sample)]
            outcomes = iter(await part.reward(_row_for(part, example, finished), finished) if finished else ())
            return [Outcome() if has_failed(sample) else next(outcomes) for sample in samples]

        async def score_part(part: Part) -> list[Outcome]:
            size = part.batch_size or len(episodes)
            batches = [episodes[start : start + size] for start in range(0, len(episodes), size)]
            by_batch = await asyncio.gather(*(score_batch(part, batch) for batch in batches))
            return [outcome for outcomes in by_batch for outcome in outcomes]

        checks = [check for check in self._choice.checks(example) if with_judge or check.verifier not in JUDGED]
        parts = [*map(self._verifier, checks), *self._own_parts]
        by_part = await asyncio.gather(*map(score_part, parts))
        samples = [await episode for episode in episodes]
        scores = []
        for index, sample in enumerate(samples):
            scores.append(self._score_of(sample, index, parts, by_part))
            if sample.interaction:
                sample.interaction.environment = None
        return scores

    async def score_texts(self, example: Example, texts: list[str]) -> list[Score]:
        """Scores a group of answers that were not sampled here, and so have no tokens."""
        return await self.score_written(example, [Sample.written(text, []) for text in texts])

    async def score_written(self, example: Example, samples: list[Sample], with_judge: bool = True) -> list[Score]:
        """Scores a group of samples that are whole already."""
        episodes: list[asyncio.Future[Sample]] = [asyncio.Future() for _ in samples]
        for episode, sample in zip(episodes, samples, strict=True):
            episode.set_result(sample)
        scores = await self.score(example, episodes, with_judge)
        give_failure_rewards([scores], self.settings)
        return scores

    def _verifier(self, check: Check) -> Part:
        needs_tags = check.verifier == "string_matcher" and self.settings.string_matcher_needs_tags
        name = "tagged_string_matcher" if needs_tags else check.function
        reward: Reward = RetriedVerifier(self._workers, Verification(name, check.truth))
        if check.verifier in RUN_CODE:
            pauses = () if self.settings.code_api_url else PAUSES  # A server has its code_api_retries.
            reward = RetriedVerifier(self._code_workers, CodeTask(check.truth), pauses)
        if self.judge and check.verifier in JUDGED:
            reward = functools.partial(self.judge.score, check.label, check.truth)
        return Part(check.verifier, self.settings.verification_reward, reward, is_verifier=True)

    def _score_of(self, sample: Sample, index: int, parts: list[Part], by_part: list[list[Outcome]]) -> Score:
        """Returns the score of the group's sample at `index`. `by_part` has each term's outcomes for the group."""
        outcomes = [of_the_group[index] for of_the_group in by_part]
        failure = self.failures.among([part.name for part in parts], outcomes, sample)
        if failure is None:
            return self._combine(parts, outcomes, sample)
        if failure.blame == "machinery":
            return failure
        terms = zip(parts, outcomes, by_part, strict=True)
        wrong = [as_wrong(own, of_the_group, part.weight, sample) for part, own, of_the_group in terms]
        return with_failure(self._combine(parts, wrong, sample), failure)

    def _combine(self, parts: list[Part], outcomes: list[Outcome], sample: Sample) -> Score:
        """Adds the terms up. A None leaves out one term, as in TRL."""
        score = Score(reward=None if parts or self._episodes_give_rewards else 0.0)  # A teacher needs no reward.
        passed = []
        from_checkers = []
        if episode := sample.interaction:
            score.roles = dict(episode.role_rewards)
            score.metrics |= {f"environment_{name}": value for name, value in episode.metrics.items()}
            if episode.reward is not None:
                score.reward = score.shares["environment"] = score.metrics["environment_reward"] = episode.reward
            if (verdict := Outcome(extras=episode.metrics).verdict) is not None:
                passed.append(verdict)
        for part, outcome in zip(parts, outcomes, strict=True):
            score.metrics |= {f"{part.name}_{name}": value for name, value in outcome.extras.items()}
            score.metrics |= outcome.metrics
            score.extras |= outcome.columns
            if outcome.verdict is not None:
                passed.append(outcome.verdict)
            if outcome.value is not None:
                share = part.weight * outcome.value
                score.reward = (score.reward or 0.0) + share
                score.roles = {role: None if own is None else own + share for role, own in score.roles.items()}
                score.shares[part.name] = score.shares.get(part.name, 0.0) + share
                # A function of weight 0 is there to be watched.
                score.metrics[f"{part.name}_reward"] = share if part.weight else outcome.value
                if part.weight > 0 and part.name in self._possible_checkers:
                    from_checkers.append(share)
                if part.is_verifier:
                    passed.append(outcome.value == 1 or bool(outcome.verdict))
                    score.metrics[f"{part.name}_correct_rate"] = float(passed[-1])
        if from_checkers and "environment" in score.shares:
            from_checkers.append(score.shares["environment"])
        score.correct = all(passed) if passed else counts_as_correct(score.reward, from_checkers)
        if self.settings.apply_r1_style_format_reward and score.reward is not None:
            self._apply_format_reward(score, sample.last_reply)
        return score

    def _apply_format_reward(self, score: Score, reply: str) -> None:
        check_form = loose_think_answer_format if self.settings.loose_format_check else think_answer_format
        score.metrics["format_rate"] = has_form = check_form(reply)
        if self.settings.additive_format_reward:
            bonus = self.settings.r1_style_format_reward if has_form else 0.0
            score.adjust("r1_format", lambda reward: reward + bonus)
        else:  # Bad form must never be a way out of a negative reward.
            score.adjust("r1_format", lambda reward: reward if has_form else min(reward, 0.0))


def _row_for(part: Part, example: Example, samples: list[Sample]) -> Example:
    """Returns the row as this term must see it.

    A verifier reads one episode's last turn, which need not begin within thinking as the first did.
    """
    interaction = samples[0].interaction
    if not part.is_verifier or interaction is None or interaction.opens_thinking == example.opens_thinking:
        return example
    return replace(example, opens_thinking=interaction.opens_thinking)
