"""What the objective means for the other settings: their defaults, and which of them have no effect."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from open_rl.algorithms.supervised_settings import DPO, RL, SFT
from open_rl.settings import Unused

if TYPE_CHECKING:
    from open_rl.config.config import Config

_RATES = {RL: 1e-6, SFT: 2e-5, DPO: 5e-7}
_RATES_OF_ADAPTERS = {RL: 1e-5, SFT: 2e-4, DPO: 5e-6}  # An adapter needs about ten times the rate of the whole model.

_INSTEAD = {
    "num_unique_prompts_rollout": "A step has train_batch_size rows.",
    "num_mini_batches": "A step is one update, on train_batch_size rows.",
    "num_epochs": "Passes over the data are num_train_epochs.",
    "total_episodes": "Use num_train_epochs or num_training_steps.",
    "tasks": "Mix sources with dataset_mixer_list.",
}
_INSTEAD_IN_DPO = {"beta": "Use dpo_beta.", "loss_fn": "Use dpo_loss_type."}
_OF_SAMPLING = ("response_length", "temperature", "vllm_top_p", "top_k", "stop_strings", "skip_special_tokens")
_OF_EVAL_SAMPLING = ("eval_pass_at_k", "eval_temperature", "eval_top_p", "eval_response_length")
_OF_EVAL_PROMPTS = ("ground_truths_key", "verifier_key", "show_choices", "raw_reward_arguments")
_OF_TRAINING_REWARDS = ("non_stop_penalty", "overlong_buffer_length")
OF_WRITTEN_CALLS = ("tool_parser_type", "pass_tools_to_chat_template")
"""These decide how the rows' own tools and calls are written."""
_OF_SHOWN_TOOLS = (*OF_WRITTEN_CALLS, "tools", "tool_call_names", "tool_configs")


def defaults_of(objective: str, use_peft: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {"learning_rate": (_RATES_OF_ADAPTERS if use_peft else _RATES)[objective]}
    if objective != RL:
        defaults |= {"lr_scheduler_type": "linear", "warmup_ratio": 0.03}
    return defaults


def unused_without_rl(config: "Config") -> Iterator[Unused]:
    """Yields what only RL has a use for. Sampling and rewards stay while an eval may need them."""
    supervised = config.supervised
    of_the_algorithm = set(config.algorithm.changed()) - {"router_aux_loss_coef"}
    if supervised.has_pairs:
        of_the_algorithm.discard("ref_model_name_or_path")
    names = [
        *config.run.changed("tasks", "total_episodes", "save_traces"),
        *sorted(of_the_algorithm),
        *config.critic.changed(),
        *(name for name in config.rollout.changed() if name not in _OF_SAMPLING),
        *config.reward.changed(*_OF_TRAINING_REWARDS),
        *config.engine.changed("max_logprob_gap"),
        *config.data.changed("last_assistant_turn"),
    ]
    instead = _INSTEAD | _INSTEAD_IN_DPO if supervised.has_pairs else _INSTEAD
    for name in names:
        yield Unused(name, f"with objective {supervised.objective}", instead.get(name, "Remove it."))
    if not config.has_eval:
        yield from unused_without_sampling(config, "and no eval")


def unused_without_sampling(config: "Config", why: str) -> Iterator[Unused]:
    """Yields what SFT and DPO need only for an eval that samples."""
    reason = f"with objective {config.supervised.objective} {why}, since nothing is sampled"
    # Switching verifiers off is how an eval is kept from sampling.
    turns_verifiers_off = config.has_eval and config.reward.apply_verifiable_reward is False
    names = [
        *config.rollout.changed(*_OF_SAMPLING),
        *config.eval.changed(*_OF_EVAL_SAMPLING),
        *config.data.changed(*_OF_EVAL_PROMPTS),
        *(name for name in config.engine.changed() if name != "engine" or config.engine.uses_vllm),
        *(name for name in config.reward.changed() if name != "apply_verifiable_reward" or not turns_verifiers_off),
        *(name for name in config.episodes.changed() if name not in _OF_SHOWN_TOOLS),
    ]
    for name in names:
        yield Unused(name, reason, "Remove it, or give an eval whose rows have a verifier.")
    for name in config.data.changed("max_prompt_token_length"):
        yield Unused(name, reason, "Use max_seq_length.")
