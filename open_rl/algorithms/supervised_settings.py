from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.settings import Settings, Unused, setting

RL = "rl"
SFT = "sft"
DPO = "dpo"
_USUAL_BETA = {"dpo": 0.1, "dpo_norm": 5.0}


@dataclass(frozen=True)
class SupervisedSettings(Settings):
    """Objective, SFT and DPO"""

    objective: str = setting(
        RL,
        "rl learns from rewards, sft from demonstrations, and dpo from pairs of a chosen and a rejected answer.",
        choices=(RL, SFT, DPO),
    )
    train_batch_size: int = setting(
        32, "Rows in a step, over all learners. The last step of a pass has the rest.", minimum=1, maximum=1_000_000
    )
    train_batch_tokens: int | None = setting(
        None, "Tokens in a step, on average, instead of train_batch_size.", minimum=1, maximum=1e12
    )
    max_seq_length: int | None = setting(
        None, "Rows of more tokens are dropped and counted. Unset, it is the model's context.", minimum=2
    )
    truncate_long_rows: bool = setting(
        False, "Cut long rows at max_seq_length instead of dropping them, and count them."
    )
    completion_key: str | None = setting(
        None, "For sft, the column or path that holds what the model is to write. Unset, it is recognised."
    )
    assistant_only_loss: bool = setting(
        True, "For sft, train only on the assistant's turns of a conversation. Off, on every token, as in TRL."
    )
    min_reward: float | None = setting(
        None,
        "For sft, rows with a lower reward column are left out. Unset, a run's own samples must be correct, and "
        "other rows are all kept.",
    )
    dpo_loss_type: str = setting(
        "dpo", "dpo compares the answers' log-probs, and dpo_norm their means over tokens.", choices=tuple(_USUAL_BETA)
    )
    dpo_beta: float | None = setting(
        None, "The scale of DPO's margin. Unset, it is 0.1, or 5 with dpo_norm.", above=0, maximum=1e30
    )

    @property
    def is_used(self) -> bool:
        return self.objective != RL

    @property
    def has_pairs(self) -> bool:
        return self.objective == DPO

    @property
    def margin_scale(self) -> float:
        return self.dpo_beta or _USUAL_BETA[self.dpo_loss_type]

    def unused(self) -> Iterator[Unused]:
        reason = f"with objective {self.objective}"
        if not self.is_used:
            for name in self.changed("train_batch_size"):
                yield Unused(name, reason, "A step of RL has num_unique_prompts_rollout prompts.")
            for name in self.changed("max_seq_length"):
                yield Unused(name, reason, "Use max_prompt_token_length and response_length.")
            yield from self.without_effect(["train_batch_tokens", "truncate_long_rows"], reason)
        if self.train_batch_tokens:
            yield from self.without_effect(["train_batch_size"], "beside train_batch_tokens")
        if self.objective != SFT:
            yield from self.without_effect(["completion_key", "assistant_only_loss", "min_reward"], reason)
        if self.objective != DPO:
            yield from self.without_effect(["dpo_loss_type", "dpo_beta"], reason)
