"""Other trainers' settings that have no meaning here, each with what to do instead. The table is open-instruct's."""

import re
from collections.abc import Iterable

from open_rl.config.names import SETTINGS
from open_rl.config.peers import advice_for_peer
from open_rl.config.presets import PEERS, PEERS_BY_OBJECTIVE
from open_rl.errors import InputError

ADVICE = {
    r"deepspeed_offload_\w+": "There is no offloading. Save memory with more learners or gradient_checkpointing.",
    r"deepspeed\w*": "Learners use FSDP, not DeepSpeed. Remove it, or see fsdp_shard_degree and fsdp_num_replicas.",
    r"gather_whole_model|vllm_sync_backend": "Weights always stream in buckets, over NCCL or gloo. Remove it.",
    r"max_tool_calls": "Use max_steps.",
    r"mask_tool_use": "Only sampled tokens are ever trained on. Remove it.",
    r"lora_dropout": "There is no dropout: it would part the trainer's log-probs from the sampler's. Remove it.",
    r"lora_modules_to_save": "LoRA trains adapters alone. lora_target_modules can name lm_head.",
    r"lora_task_type": "It is always CAUSAL_LM. Remove it.",
    r"lora_rank|peft_config": "Use use_peft, with lora_r, lora_alpha and lora_target_modules.",
    r"lora_adapter_path": "Give the adapter's folder as model_name_or_path, with use_peft.",
    r"attn_implementation|use_flash_attn|fused_optimizer": "The device picks the kernels. Remove it.",
    r"dataset_(local_cache_dir|cache_mode|skip_cache|config\w*hash)": "Remove it; see $OPEN_RL_CACHE.",
    r"dataset_transform_fn|shuffle_eval_dataset": "Remove it; `open-rl data` shows how rows are read.",
    r"max_token_length": "Use max_prompt_token_length and response_length.",
    r"num_evals": "Use local_eval_every.",
    r"warm_up_steps": "Use warmup_steps.",
    r"lam": "Use gae_lambda.",
    r"stop_token(_id)?": "Stop ids come from the model's generation_config.json. Add others with stop_strings.",
    r"masked_mean_\w+": "Use loss_denominator.",
    r"truncated_importance_sampling_ratio_cap": "Use rho_clamp_upper_bound.",
    r"wandb_project_name": "Use wandb_project.",
    r"hf_(entity|repo_url)": "Use hf_repo_id, as OWNER/NAME.",
    r"try_launch_beaker\w*|oe_eval_\w+|eval_(priority|workspace)|gs_\w+": (
        "To launch a job for each folder in hf_steps/, use the callback on_export.py:OnExport."
    ),
    r"max_length_verifier_\w+": "To penalise length, use overlong_buffer_length or a reward_fn.",
    r"tis_mask_\w+": "Use rho_mask_lower_bound and rho_mask_upper_bound.",
    r"dppo_\w+": "loss_fn dppo has dppo_divergence, dppo_threshold and dppo_ratio_cap. See also use_vllm_logprobs.",
    r"tvpo_\w+": "That loss is not built in. loss_fn also takes file.py:function.",
    r"(use_)?liger_\w+|lm_head_fp32": "Log-probs always come from slices of the logits, in model_dtype. Remove it.",
    r"set_weight_decay_on_bias_and_norm": "Use decay_bias_and_norm.",
    r"(enable_)?queue_dashboard\w*": "Remove it; report.html shows where the time goes.",
    r"cache_dataset_only": "Use `open-rl check`, which reads and caches the data.",
    r"verbose": "The full log is always in the run's train.log. Remove it.",
    r"backend_timeout": "Dead learners are noticed at once; for engines, use vllm_timeout.",
}


def _advice_for(name: str) -> str | None:
    name = name.replace("-", "_")
    if name.startswith("callbacks.") or name.removeprefix("no_") in SETTINGS:
        return None
    found = (text for pattern, text in ADVICE.items() if re.fullmatch(f"(no_)?({pattern})", name))
    advice = next(found, None) or advice_for_peer(name)
    for like, peer in PEERS.items():
        if peer.flag_of(name):
            advice = f"{advice or ''} With `--like {like}`, that trainer's flags and defaults are taken.".lstrip()
    for objective, peers in PEERS_BY_OBJECTIVE.items():
        for like, peer in peers.items():
            if peer.flag_of(name) and not advice:
                advice = f"With `--like {like} --objective {objective}`, that trainer's flags and defaults are taken."
    return advice


def refuse_foreign(names: Iterable[str]) -> None:
    """Refuses other trainers' settings among the names, all in one message."""
    if found := [f"{name} has no meaning here. {advice}" for name in names if (advice := _advice_for(name))]:
        raise InputError("\n".join(found))
