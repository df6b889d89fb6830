"""What the environments of several turns share: a policy that answers messages, and what a failure does."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from open_rl.data.prompts import Prompt
from open_rl.data.tool_columns import ToolChoice
from open_rl.environments.interface import Environment
from open_rl.environments.policy import Budget, Policy
from open_rl.environments.prompter import Prompter
from open_rl.environments.renderers import Renderers
from open_rl.environments.results import EpisodeFailed
from open_rl.processes.retrying import try_until_sure
from open_rl.processes.sharing import SharedWorkerFailed
from open_rl.processes.suspects import Suspect
from open_rl.secrecy import scrubbed
from open_rl.types import Completion, Sample, Sampling


class _Try(NamedTuple):
    """One play of an episode."""

    sample: Sample
    failure: EpisodeFailed | None
    is_in_doubt: bool = False
    """Whether it has failed in a shared worker, and so perhaps through a neighbour."""

    @property
    def suspect(self) -> Suspect | None:
        """Whom the failure points at. None if there is no failure, or if playing again would change nothing."""
        if self.failure is None or self.failure.is_settled:
            return None
        if self.failure.cause == "exception" and not self.sample.length:
            return Suspect.MACHINERY  # The model has written nothing yet.
        return self.failure.suspect

    @property
    def retry_after(self) -> float:
        return self.failure.retry_after if self.failure else 0.0

    def stands_against(self, replay: "_Try") -> bool:
        """Whether this failure is the model's although the replay has not shown it again.

        An environment with a randomness of its own may go another way. That must not give the model a second chance.
        """
        if self.failure is None or not self.sample.length:
            return False
        if self.is_in_doubt:
            looks_like_the_models = self.failure.cause == "exception"
        else:
            looks_like_the_models = self.failure.cause == "crash" and self.suspect is Suspect.PROBABLY_MODEL
        # A replay gets the very same completions from memory, for as long as its prompts are the same.
        pairs = zip(self.sample.turns, replay.sample.turns, strict=False)
        has_gone_another_way = any(own.completion is not other.completion for own, other in pairs)
        return looks_like_the_models and has_gone_another_way

    def as_the_models(self) -> "_Try":
        assert self.failure is not None
        return _Try(self.sample, EpisodeFailed(self.failure.cause, str(self.failure), Suspect.MODEL, is_settled=True))


class _GoodEpisode(NamedTuple):
    """An episode that has come to its end. Playing it again shows whether the machinery still works."""

    prompt: Prompt
    completions: list[Completion]
    sampling: Sampling
    seed: int
    group_seed: int

    def policy(self) -> Policy:
        """Returns a policy that repeats this episode's turns, whatever it is asked. The engine never hears of it."""
        remaining = itertools.chain(self.completions, itertools.repeat(self.completions[-1]))

        async def draw(tokens: np.ndarray, sampling: Sampling, seed: int) -> Completion:
            return next(remaining)

        pictures = dict(self.prompt.example.pictures)
        return Policy(draw, self.sampling, self.seed, group_seed=self.group_seed, pictures=pictures)


class Conversation:
    """Wraps an environment of several turns. An episode that fails is returned with its failure, and the others go on.

    After a failure that may be the machinery's, the episode is played again from its start, as its state is lost.
    """

    def __init__(self, environment: Environment, renderers: Renderers, budget: Budget) -> None:
        self._environment = environment
        self._renderers = renderers
        self._budget = budget
        self._good: dict[Hashable, _GoodEpisode] = {}

    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        # A replay gets its turns so far from memory. The model then gets no second chance, and the engine's batches,
        # and so its bits, are the same as without the failure.
        policy = policy.remembering()
        tries: list[_Try] = []

        async def attempt() -> _Try:
            played = await self._play(prompt, policy, is_replay=bool(tries))
            if tries and tries[-1].stands_against(played):
                played = tries[-1].as_the_models()
            tries.append(played)
            return await attempt() if played.is_in_doubt else played

        async def plays_a_good_episode() -> bool | None:
            good = self._good.get(_services_used(prompt, tries[-1].sample))
            if good is None:
                return None
            failure = (await self._play(good.prompt, good.policy(), is_replay=True)).failure
            return failure is None or failure.suspect is Suspect.MODEL

        while True:
            (sample, failure, _), culprit = await try_until_sure(attempt, plays_a_good_episode)
            if not (failure and failure.call and culprit is Suspect.MODEL):
                break
            policy.mistaken_calls.add(failure.call)  # So the model is told of this error, and may recover.

        if failure is None:
            completions = [turn.completion for turn in sample.turns]
            if sample.length:
                good = _GoodEpisode(prompt, completions, policy.sampling, policy.seed, policy.group_seed)
                self._good[_services_used(prompt, sample)] = good
        elif sample.interaction and sample.length:
            sample.interaction.is_models_failure = (culprit or failure.suspect) is Suspect.MODEL
        return sample

    async def _play(self, prompt: Prompt, policy: Policy, is_replay: bool) -> _Try:
        prompter = Prompter(self._renderers, prompt.example, policy.sampling)
        policy = policy.for_conversation(self._budget, prompter, is_replay)
        try:
            played = _Try(await self._environment.play(prompt, policy), None)
        except EpisodeFailed as failure:
            played = _Try(await _cut_short(policy, failure), failure)
        except SharedWorkerFailed as shared:
            doubted = EpisodeFailed(shared.failure.cause, str(shared), shared.failure.suspect)
            played = _Try(await _cut_short(policy, doubted), doubted, is_in_doubt=True)
        finally:
            prompter.close()
        if policy.error:
            raise policy.error
        return played


async def _cut_short(policy: Policy, failure: EpisodeFailed) -> Sample:
    await policy.end()
    policy.record.failure = failure.cause
    policy.record.detail = scrubbed(str(failure))
    return policy.finish(policy.record.reward)


def _services_used(prompt: Prompt, sample: Sample) -> Hashable:
    """Returns a key for what an episode relies on: its environment, and whether it calls tools.

    A good episode shows that the machinery works only for episodes with the same key.
    """
    choice = prompt.example.tool_choice or ToolChoice()
    has_called = bool(sample.interaction and sample.interaction.counts["calls"])
    return choice.routed_to, tuple(choice.environments), has_called
