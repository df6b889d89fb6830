import asyncio
import contextlib
import itertools
from collections import Counter

import pytest

from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import read_example
from open_rl.data.prompts import Prompt
from open_rl.data.settings import DataSettings
from open_rl.engines.interface import make_completion
from open_rl.environments.plan import plan_episodes
from open_rl.environments.policy import Policy
from open_rl.environments.settings import EpisodeSettings
from open_rl.environments.start import start_environment
from open_rl.tasks.settings import RolloutSettings
from open_rl.tasks.stops import make_sampling
from tests import talker

GROUP_SEED = 77


class Stage:
    """Plays episodes in which the model's turns are given. Everything else is real."""

    def __init__(self, stack, template, row, response_length, settings):
        self.tokenizer = talker.make_tokenizer(talker.published_template(template))
        encoder = PromptEncoder(self.tokenizer, DataSettings())
        self.row = row or {"prompt": [{"role": "user", "content": "Why?"}]}
        traits = Counter(read_example(self.row, "row", encoder.settings).traits)
        self.plan = plan_episodes(EpisodeSettings(**settings), traits, 1, encoder)
        own_stack = stack.enter_context(contextlib.ExitStack())
        running = start_environment(self.plan, 10_000, 8, True, own_stack)
        self.environment = running.environment
        self.most_episodes = running.most_episodes
        self.close = own_stack.close
        self.sampling = make_sampling(RolloutSettings(response_length=response_length), (0,), encoder)
        self.end = self.tokenizer.get_vocab().get(encoder.end_of_turn, self.tokenizer.eos_token_id)
        self.delay = 0

    async def before_turn(self, number):
        await asyncio.sleep(self.delay)

    def spell(self, text):
        """Letter by letter, which is not how the tokenizer would."""
        return [token for letter in text for token in self.tokenizer.encode(letter)]

    async def episode(self, turns, **columns):
        async def draw(prompt, sampling, seed):
            await self.before_turn(next(numbers))
            text = next(remaining)
            tokens = self.spell(text) + ([] if text.endswith(self.plan.stop_strings) else [self.end])
            reason = "length" if len(tokens) > sampling.max_tokens else "stop"
            return make_completion(
                tokens[: sampling.max_tokens],
                [-1.0] * len(tokens[: sampling.max_tokens]),
                reason,
                sampling,
                self.tokenizer,
            )

        remaining, numbers = iter(turns), itertools.count()
        example = read_example(self.row | columns, "row", DataSettings())
        prompt = Prompt(0, "rows", self.tokenizer.encode("Why?"), example)
        return await self.environment.play(prompt, Policy(draw, self.sampling, 1, group_seed=GROUP_SEED))

    def play(self, *turns, **columns):
        return asyncio.run(self.episode(turns, **columns))


@pytest.fixture
def stage():
    with contextlib.ExitStack() as stack:
        yield lambda template="qwen2_5", row=None, response_length=2000, **settings: Stage(
            stack, template, row, response_length, settings
        )


@pytest.fixture
def fit(whole_fit):
    return whole_fit
