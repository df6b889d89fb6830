"""Two small games, with the names, tools and rewards that open-instruct's data expects."""

from open_rl.environments.results import Step


class Counter:
    """Count to the target and submit. Each move costs 0.1; a right submission gives 1, and a wrong one costs 0.5."""

    def __init__(self, target: int = 5) -> None:
        self._target = target
        self._value = 0

    def reset(self, target: int | None = None) -> None:
        self._target = self._target if target is None else int(target)

    def increment(self) -> Step:
        """Adds 1 to the counter."""
        return self._move(1)

    def decrement(self) -> Step:
        """Takes 1 off the counter."""
        return self._move(-1)

    def submit(self) -> Step:
        """Ends the game with the counter as it stands."""
        if self._value == self._target:
            return Step(f"Right: the target was {self._target}.", 1.0, done=True)
        return Step(f"Wrong: the counter stands at {self._value}, and the target was {self._target}.", -0.5, done=True)

    def _move(self, change: int) -> Step:
        self._value += change
        return Step(f"The counter stands at {self._value}.", -0.1)


class GuessNumber:
    """Find the row's `number`. A guess earns 1 minus its distance from that, as a share of the range."""

    def __init__(self, min_val: int = 1, max_val: int = 100) -> None:
        self._width = max(1, max_val - min_val)
        self._secret = 0

    def reset(self, number: int) -> None:
        self._secret = int(number)

    def guess(self, number: int) -> Step:
        """Tries a number, and says whether the secret one is higher or lower.

        Args:
            number: The number to try.
        """
        if type(number) is not int:
            return Step("A guess must be a whole number.", -0.1)
        if number == self._secret:
            return Step("That is the number.", 1.0, done=True)
        # Far outside the range the reward stops falling, or one wild guess would swamp its group.
        distance = min(abs(number - self._secret), 2 * self._width)
        return Step(f"The number is {'higher' if number < self._secret else 'lower'}.", 1 - distance / self._width)
