"""open-instruct's flags that are not settings here, as of its commit e6c3044, and what `like` makes of each."""

import os
import re
from typing import Any

from open_rl.config.translation import Fixed, Translation
from open_rl.errors import InputError
from open_rl.settings import convert

# None of these can change what is learned. The last two lines are flags that their GRPO scripts take and never read.
_WITHOUT_EFFECT = """
oe_eval_tasks oe_eval_max_length oe_eval_beaker_image oe_eval_gpu_multiplier eval_priority eval_workspace
try_launch_beaker_eval_jobs_on_weka gs_bucket_path gs_checkpoint_state_dir hf_repo_url verbose backend_timeout
enable_queue_dashboard queue_dashboard_port gather_whole_model vllm_sync_backend vllm_attention_backend
dataset_cache_mode dataset_local_cache_dir dataset_config_hash dataset_config_eval_hash dataset_skip_cache
tokenizer_files_hash attn_implementation use_cache fused_optimizer activation_checkpointing_mode
activation_checkpointing_modules deepspeed_offload_param deepspeed_offload_optimizer deepspeed_checkpoint_load_universal
lora_dropout lora_modules_to_save lora_task_type bnb_4bit_quant_type
use_bnb_nested_quant max_active_rubrics cache_evolving_rubric_data_dir max_length_verifier_max_length
world_size max_possible_score data_loader_seed gradient_accumulation_steps max_seq_length max_train_steps cp_degree
cp_strategy logging_steps report_to checkpointing_steps ephemeral_save_interval
"""
_TRANSLATED = ("deepspeed_stage", "deepspeed_zpg", "hf_entity", "tokenizer_name")


FIXED = {
    "mask_tool_use": Fixed(True, "Only sampled tokens are ever trained on."),
    "only_reward_good_outputs": Fixed(False, "A reward_fn can read the episode's messages, and give 0 for a failure."),
    "apply_evolving_rubric_reward": Fixed(False, "There are no evolving rubrics. llm_judge_criteria gives fixed ones."),
    "load_in_8bit": Fixed(False, "Weights are never quantised."),
    "load_in_4bit": Fixed(False, "Weights are never quantised."),
    "dtype": Fixed("bfloat16", "Use model_dtype."),
    "set_weight_decay_on_bias_and_norm": Fixed(True, "Use decay_bias_and_norm."),
    "use_fast": Fixed(True, "transformers chooses the tokenizer's class."),
    "use_slow_tokenizer": Fixed(False, "transformers chooses the tokenizer's class."),
    "get_tokenizer_fn": Fixed("get_tokenizer_tulu_v2_2", "Use chat_template_name and add_bos."),
    "dataset_transform_fn": Fixed(
        ["rlvr_tokenize_v1", "rlvr_max_length_filter_v1"], "`open-rl data` shows how rows are read."
    ),
    "cache_dataset_only": Fixed(False, "`open-rl check` reads and caches the data."),
}
_FIXED_WITH_LORA = {
    "lora_dropout": Fixed(0.0, "Dropout would part the trainer's log-probs from the sampler's."),
    "lora_modules_to_save": Fixed([], "LoRA trains adapters alone."),
}
SHARED_FLAGS = frozenset([*_WITHOUT_EFFECT.split(), *_TRANSLATED])
FLAGS = SHARED_FLAGS.union(FIXED)
_MISSING_TOOLS = {
    "a hosted search service": ("serper_search", "jina_browse", "s2_search", "crawl4ai_browse", "dr_agent_mcp"),
    "a Docker sandbox": ("generic_sandbox",),
}
_OWN_TEMPLATE = "olmo123"
"""They take any unknown name for the tokenizer's template, and their scripts use this one."""


def translate(run: Translation) -> None:
    """Turns their flags into our settings. Those that then remain in `run.flags` have no effect."""
    translate_shared(run, FIXED)


def translate_shared(run: Translation, fixed: dict[str, Fixed]) -> None:
    """Translates the flags that their scripts of RL, SFT and DPO have in common."""
    values, theirs = run.values, run.flags
    _refuse_what_we_lack(theirs, values, fixed)

    _translate_sharding(theirs, values)
    _translate_addresses(values, run.notes)
    for key in values.keys() & {"dataset_mixer_list_splits", "dataset_mixer_eval_list_splits"}:
        if len(splits := set(convert(key, values[key], list[str]))) == 1:  # A script may repeat it once too often.
            values[key] = [*splits]
    if "tokenizer_name" in theirs:
        values.setdefault("tokenizer_name_or_path", theirs.pop("tokenizer_name"))
    if values.get("hf_repo_id"):
        values.setdefault("push_to_hub", True)
        # Each run gets a branch of its own.
        run.preset["hf_repo_revision"] = run.setting("run_name", str) or run.setting("exp_name", str, "open_rl")
        if "hf_entity" in theirs and "/" not in str(values["hf_repo_id"]):
            values["hf_repo_id"] = f"{theirs.pop('hf_entity')}/{values['hf_repo_id']}"
    if values.get("chat_template_name") == _OWN_TEMPLATE:
        run.notes.append(f"chat_template_name {values.pop('chat_template_name')} (the tokenizer's own is used)")
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1":
        lengths = [run.setting(name, int, 256) for name in ("max_prompt_token_length", "response_length")]
        values.setdefault("max_position_embeddings", sum(lengths))
    # Our settings have their names, so any of them may be one that their script sets to no effect.
    run.origins = {name: name for name in values}


def _refuse_what_we_lack(theirs: dict[str, Any], values: dict[str, Any], always_fixed: dict[str, Fixed]) -> None:
    has_lora = convert("use_peft", values.get("use_peft", False), bool)
    fixed_flags = always_fixed | _FIXED_WITH_LORA if has_lora else always_fixed
    problems = []
    for name, fixed in fixed_flags.items():
        if theirs.get(name) in (None, {}):
            continue
        kind = list[str] if isinstance(fixed.value, list) else type(fixed.value)
        if convert(name, theirs[name], kind) != fixed.value:
            problems.append(f"{name} {theirs[name]} is not supported. {fixed.advice}")
    for tool in convert("tools", values.get("tools"), list[Any]):
        problems += [
            f"The tool {tool} needs {need}, and is not built in. Give your own as file.py:function, or use generic_mcp."
            for need, names in _MISSING_TOOLS.items()
            if tool in names
        ]
    if problems:
        raise InputError("\n".join(problems))


def _translate_sharding(theirs: dict[str, Any], values: dict[str, Any]) -> None:
    """Stage 0 shards nothing. FSDP shards all that stage 3 does, which also serves for stages 1 and 2."""
    stage = convert("deepspeed_stage", theirs.get("deepspeed_stage", 3), int)
    if not 0 <= stage <= 3:
        raise InputError(f"deepspeed_stage must be 0, 1, 2 or 3, but got {stage}.")
    if values.get("fsdp_shard_degree") or values.get("fsdp_num_replicas"):
        return
    theirs.pop("deepspeed_stage", None)
    learners = sum(convert("num_learners_per_node", values.get("num_learners_per_node"), list[int]))
    group = convert("deepspeed_zpg", theirs.get("deepspeed_zpg", 1), int)
    if stage == 0:
        values["fsdp_shard_degree"] = 1
    elif stage == 3 and group > 1 and learners >= group and learners % group == 0:
        values["fsdp_shard_degree"] = group
        del theirs["deepspeed_zpg"]


def _translate_addresses(values: dict[str, Any], notes: list[str]) -> None:
    # Their jobs start a code server, and a shell then fills in its address.
    url = os.path.expandvars(str(values.get("code_api_url") or ""))
    if re.fullmatch(r"(\$\{?CODE_API_URL\}?)?/test_program\w*", url):
        del values["code_api_url"]
        notes.append("code_api_url ($CODE_API_URL is not set, so the local sandbox is used)")
    elif url:
        values["code_api_url"] = url
    if values.get("llm_judge_url") and values.get("llm_judge_model"):
        values["llm_judge_model"] = str(values["llm_judge_model"]).removeprefix("hosted_vllm/")
