"""The trainers that `like` can name. A preset is ordinary settings: their defaults, and their reading of data."""

from typing import Any

from open_rl.algorithms.supervised_settings import DPO, RL, SFT
from open_rl.config import open_instruct, open_instruct_supervised, trl
from open_rl.config.translation import Peer, Translation
from open_rl.config.trl import supervised as trl_supervised
from open_rl.errors import InputError

_TRL_AND_VERL: dict[str, Any] = {
    "prefer_prompt_column": True,
    "raw_reward_arguments": True,
    "show_choices": False,
    "show_passage": False,
    "skip_special_tokens": True,
    "response_length": 512,
    "clip_higher": 0.2,
    "advantage_normalization_type": "standard",
    "advantage_std_correction": 1,
    "filter_zero_std_samples": False,
    "use_rho_correction": False,
    "replay_sampling_mask": False,
    "router_replay": False,
    "learning_rate": 1e-6,
    "min_lr_rate": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "open-instruct": {
        "total_episodes": 100_000,
        "max_prompt_token_length": 256,
        "vllm_num_engines": 1,
        "async_steps": 8,
        "replay_sampling_mask": False,
        "router_replay": False,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "linear",
        "decay_bias_and_norm": False,  # Despite its name, their set_weight_decay_on_bias_and_norm spares them.
        "beta": 0.05,
        "load_ref_policy": True,
        "verification_reward": 10.0,
        "no_resampling_by_reward": True,
        "string_matcher_needs_tags": True,
        "loose_format_check": True,
        "llm_judge_temperature": 1.0,
        "llm_judge_max_tokens": 2048,
        "llm_judge_max_context_length": 8192,
        "max_steps": 5,
        "tool_parser_type": "legacy",
        "reward_aggregator": "last",
        "wandb_project": "open_instruct_internal",
    },
    "trl": {
        **_TRL_AND_VERL,
        "apply_chat_template": "messages",
        "template_columns": "ignore",
        "last_assistant_turn": "continue",
        "num_train_epochs": 3.0,
        "num_unique_prompts_rollout": 1,
        "num_samples_per_prompt_rollout": 8,
        "advantage_std_epsilon": 1e-4,
        "keep_all_samples": True,
        "shuffle_mini_batches": True,
        "loss_denominator": "step_token",
        "use_bias_correction_kl": True,
        "router_aux_loss_coef": None,
        "lr_scheduler_type": "linear",
        "lr_scheduler_style": "transformers",
        "decay_bias_and_norm": False,
        "lora_r": 16,
        "lora_alpha": 32.0,
        "lora_target_modules": ["q_proj", "v_proj"],
        "eval_pass_at_k": 8,
    },
    "verl": {
        **_TRL_AND_VERL,
        "last_assistant_turn": "keep",
        "gsm8k_needs_marker": True,
        "max_prompt_token_length": 512,
        "advantage_std_epsilon": 1e-6,
        "delta": 3.0,
        "kl_max": 10.0,
        "lr_scheduler_style": "verl",
        "weight_decay": 0.01,
        "lora_alpha": 16.0,
        "eval_temperature": 0.0,
        "eval_on_step_0": True,
    },
}


def _fit_verls_preset(translation: Translation) -> None:
    """verl's own flags are not read, but some of its defaults depend on the user's settings."""
    if translation.setting("loss_fn", str, "dapo") != "dapo":
        del translation.preset["delta"]  # Its other losses have no dual clip.
    if translation.setting("eval_pass_at_k", int, 1) > 1 or translation.setting("eval_top_p", float):
        del translation.preset["eval_temperature"]  # These ask for an eval that samples.


# Whoever bounds rho wants it, and neither peer's default is meant for stale or coarsely rounded samples.
_ASKING_FOR_RHO = (
    *("rho_clamp_lower_bound", "rho_clamp_upper_bound", "rho_mask_lower_bound", "rho_mask_upper_bound"),
    *("rho_mask_sequence_level", "rho_sequence_product", "async_steps", "sampler_dtype", "score_centering"),
)
_GIVING_WAY_IN_ALL = {"replay_sampling_mask": ("score_centering",)}
_GIVING_WAY_IN_TRL_AND_VERL = {
    **_GIVING_WAY_IN_ALL,
    "use_rho_correction": _ASKING_FOR_RHO,
    "filter_zero_std_samples": ("active_sampling",),
}
PEERS = {
    "open-instruct": Peer(
        PRESETS["open-instruct"],
        open_instruct.FLAGS,
        open_instruct.translate,
        gives_way={
            "total_episodes": ["num_training_steps", "num_train_epochs"],
            "tool_parser_type": ["agent_fn"],
            **_GIVING_WAY_IN_ALL,
        },
    ),
    "trl": Peer(
        PRESETS["trl"],
        trl.FLAGS,
        trl.translate,
        gives_way={"num_train_epochs": ["num_training_steps", "total_episodes"], **_GIVING_WAY_IN_TRL_AND_VERL},
    ),
    "verl": Peer(PRESETS["verl"], translate=_fit_verls_preset, gives_way=_GIVING_WAY_IN_TRL_AND_VERL),
}
PEERS_BY_OBJECTIVE = {
    RL: PEERS,
    SFT: {"open-instruct": open_instruct_supervised.SFT_PEER, "trl": trl_supervised.SFT_PEER},
    DPO: {"open-instruct": open_instruct_supervised.DPO_PEER, "trl": trl_supervised.DPO_PEER},
}


def peer_of(like: str | None, objective: str) -> Peer:
    if like is None:
        return Peer()
    if like not in PEERS_BY_OBJECTIVE[objective]:
        raise InputError(
            f"like {like} is only for objective rl. Remove it, or use {' or '.join(PEERS_BY_OBJECTIVE[objective])}."
        )
    return PEERS_BY_OBJECTIVE[objective][like]


def is_a_peers_flag(word: str) -> bool:
    return any(peer.flag_of(word) for peers in PEERS_BY_OBJECTIVE.values() for peer in peers.values())
