"""Holds an episode's turns in memory that grows with their number, and not with its square."""

import numpy as np

from open_rl.types import Completion, Turn


class TurnLog:
    """An episode's turns. A prompt that is the start of the next one, as most are, is kept as a length alone."""

    def __init__(self) -> None:
        self.sampled_tokens = 0
        self.largest_token = 0
        """The largest id that was sampled."""
        self._before_fork: list[Turn] = []
        self._since_fork: list[tuple[int, Completion]] = []
        """Each turn whose prompt is a start of the latest one, with that prompt's length."""
        self._latest_prompt = np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self._before_fork) + len(self._since_fork)

    @property
    def latest(self) -> Turn:
        return Turn(self._latest_prompt, self._since_fork[-1][1])

    def add(self, prompt: np.ndarray, completion: Completion) -> None:
        if completion.routing is not None and len(self):
            completion = Turn(prompt, completion).after(self.latest).completion
        if not np.array_equal(prompt[: len(self._latest_prompt)], self._latest_prompt):
            self._before_fork += self._turns_since_fork()
            self._since_fork = []
        self._since_fork.append((len(prompt), completion))
        self._latest_prompt = prompt
        # What was sampled is what is trained on, so nobody may change it.
        for array in (prompt, completion.token_array, completion.logprob_array):
            array.flags.writeable = False
        self.sampled_tokens += completion.length
        self.largest_token = max(self.largest_token, int(completion.token_array.max()))

    def turns(self) -> list[Turn]:
        return self._before_fork + self._turns_since_fork()

    def holds_exactly(self, turns: list[Turn]) -> bool:
        """Whether these are the turns that were sampled."""
        own = self.turns()
        if len(turns) != len(own):
            return False
        for given, sampled in zip(turns, own, strict=True):
            if given.completion is not sampled.completion or not np.array_equal(given.prompt, sampled.prompt):
                return False
        return True

    def _turns_since_fork(self) -> list[Turn]:
        """Their prompts are views of one array."""
        return [Turn(self._latest_prompt[:length], completion) for length, completion in self._since_fork]
