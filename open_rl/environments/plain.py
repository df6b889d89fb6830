"""The simplest environment: the model answers once."""

from open_rl.data.prompts import Prompt
from open_rl.environments.policy import Policy
from open_rl.types import Sample


class PlainAnswer:
    async def play(self, prompt: Prompt, policy: Policy) -> Sample:
        return Sample([await policy.answer_once(prompt.token_array)], pictures=policy.pictures)
