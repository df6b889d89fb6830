from dataclasses import dataclass
from typing import Any

from open_rl.errors import InputError
from open_rl.settings import Settings, setting


@dataclass
class RewardSettings(Settings):
    """Rewards"""

    verifier: str | None = setting(None, "The verifier for rows that name none.")
    apply_verifiable_reward: bool | None = setting(
        None, "Score with each row's verifier. Unset, it is on, unless reward_fn is given without verifier."
    )
    verification_reward: float = setting(1.0, "The reward for passing a verifier.", above=0)
    reward_fn: list[Any] = setting([], "Reward functions, as file.py:function or module:function. Their rewards add.")

    @property
    def uses_verifiers(self) -> bool:
        if self.apply_verifiable_reward is None:
            return self.verifier is not None or not self.reward_fn
        return self.apply_verifiable_reward

    def check(self) -> None:
        if not self.uses_verifiers:
            if not self.reward_fn:
                raise InputError("Nothing gives a reward. Set reward_fn, or turn apply_verifiable_reward on.")
            self.refuse_unused(["verifier", "verification_reward"], "while apply_verifiable_reward is off")
