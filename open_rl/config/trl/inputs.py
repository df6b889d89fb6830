"""TRL's model, data, rewards and engine in our terms."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from open_rl.config.translation import Translation
from open_rl.errors import InputError
from open_rl.processes.launcher import is_launched, launched_learners
from open_rl.settings import as_mapping, convert

_TRLS_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_FILE_FORMATS = ("json", "parquet", "csv")


def translate_model(run: Translation) -> None:
    options = as_mapping("model_init_kwargs", run.flag("model_init_kwargs", object))
    dtype = run.flag("dtype", str) or run.flag("torch_dtype", str)
    for option, value in options.items():
        if option in ("dtype", "torch_dtype"):
            dtype = str(value).removeprefix("torch.")
        elif option == "revision":
            run.give("model_revision", str(value), "model_init_kwargs")
        elif option in ("attn_implementation", "use_cache", "device_map"):
            run.notes.append(f"model_init_kwargs {option}")
        else:
            run.problems.append(f"model_init_kwargs {option} is not supported. Only dtype and revision are read.")
    if dtype not in (None, "auto", "float32", "bfloat16"):
        run.problems.append(f"dtype {dtype} is not supported. Use bfloat16 or float32.")

    # bf16 is on unless it is turned off, and then computes in bfloat16 whatever the weights are kept in.
    if dtype == "bfloat16" or run.flag("bf16", bool):
        run.flag("bf16", bool)  # This marks it as used, also where dtype has decided.
        run.give("model_dtype", "bfloat16", "bf16", "dtype", "torch_dtype", "model_init_kwargs")
    elif run.given("bf16"):
        run.give("model_dtype", "float32", "bf16")

    if "{" in run.setting("chat_template_name", str, ""):
        run.problems.append("chat_template as text is not supported. Save it as a Jinja file, and give its path.")


def translate_data(run: Translation) -> None:
    sources, splits = _training_sources(run)
    flags = ["datasets"] if run.flag("datasets", list[Any]) else run.given("train_dataset", "dataset_name")
    if sources:
        run.give("dataset_mixer_list", sources, *flags)
    if splits:
        run.give("dataset_mixer_list_splits", splits, *flags, "dataset_train_split")

    if run.given("eval_dataset"):
        run.give("dataset_mixer_eval_list", [run.flag("eval_dataset", object)], "eval_dataset")
    elif flags == ["dataset_name"] and run.flag("eval_strategy", str, "no") != "no":
        _give_eval_split(run, sources)
    elif run.flag("eval_strategy", str, "no") != "no" and not _has_eval_data(run):
        run.refuse("eval_strategy", "There is no data to evaluate on. Give eval_dataset or test_split_size.")
    # open-r1's script makes that column a user's turn.
    if run.given("dataset_prompt_column"):
        run.give("sft_messages_key", run.flag("dataset_prompt_column", str), "dataset_prompt_column")
        run.preset["apply_chat_template"] = "always"


def _has_eval_data(run: Translation) -> bool:
    return bool(run.values.get("dataset_mixer_eval_list") or run.values.get("holdout_share"))


def _give_eval_split(run: Translation, sources: list[Any]) -> None:
    """TRL's script evaluates on another split of the training data, unless our settings name eval data."""
    is_replaced = "eval_strategy" in run.overriding_flags and "dataset_mixer_eval_list" not in run.overriding_values
    if run.values.get("holdout_share") or ("dataset_mixer_eval_list" in run.values and not is_replaced):
        return
    run.give("dataset_mixer_eval_list", sources, "eval_strategy")
    split = run.flag("dataset_test_split", str, "test")
    if os.path.isfile(os.path.expanduser(sources[0])):
        run.refuse("eval_strategy", f"{sources[0]} is a file, and so has no split {split}. Give eval_dataset.")
    run.give("dataset_mixer_eval_list_splits", [split], "eval_strategy")


def _training_sources(run: Translation) -> tuple[list[Any], list[str]]:
    if entries := run.flag("datasets", list[Any]):  # As in TRL, it wins over dataset_name.
        pairs = [_mixed_source(entry) for entry in entries]
        return [source for source, _ in pairs], [split for _, split in pairs]
    splits = run.flag("dataset_train_split", list[str], [])
    if run.given("train_dataset"):
        return [run.flag("train_dataset", object)], splits
    if not run.given("dataset_name"):
        return [], splits
    name = run.flag("dataset_name", str)
    subset = run.flag("dataset_config", str)
    return [f"{name}:{subset}" if subset else name], splits


def _mixed_source(entry: Any) -> tuple[str, str]:
    """Returns the source and the split of one entry of `datasets`."""
    if not isinstance(entry, Mapping) or not entry.get("path"):
        raise InputError("datasets must be a list of mappings, each with a path.")
    fields = {name: value for name, value in entry.items() if value is not None}
    source = str(fields.pop("path"))
    if source in _FILE_FORMATS and isinstance(fields.get("data_files"), str):
        source = fields.pop("data_files")
    elif "name" in fields:
        source += f":{fields.pop('name')}"
    split = convert("split", fields.pop("split", "train"), str)
    if fields:
        raise InputError(
            f"{', '.join(fields)} in datasets is not supported. Use dataset_mixer_list, which takes files, folders "
            "and an amount of each."
        )
    return source, split


def translate_rewards(run: Translation) -> None:
    if run.given("reward_funcs"):
        functions = [_reward_function(run, function) for function in run.flag("reward_funcs", list[Any])]
        run.give("reward_fn", functions, "reward_funcs")
    if run.given("reward_model_name_or_path") and run.values.get("reward_weights"):
        run.problems.append("reward_weights is not supported with a reward model, whose weight is always 1. Remove it.")


def _reward_function(run: Translation, function: Any) -> Any:
    """Returns our reference to what TRL's script would import."""
    if not isinstance(function, str) or ":" in function:
        return function
    if function in _TRLS_REWARDS:
        if find_spec("trl") is None:
            run.problems.append(f"reward_funcs {function} is TRL's own code. Install trl, or use a verifier.")
        return f"trl.rewards:{function}"
    if function == "get_soft_overlong_punishment":
        run.problems.append(f"reward_funcs {function} is not supported. Use overlong_buffer_length.")
    elif "." not in function or "/" in function:
        run.problems.append(
            f"reward_funcs {function} is not one of TRL's {', '.join(_TRLS_REWARDS)}. "
            "Give your own as module.function or file.py:function, and a model as reward_model_name_or_path."
        )
    module, _, name = function.rpartition(".")
    file = module.replace(".", "/") + ".py"  # TRL looks in the working folder first.
    return f"{file}:{name}" if os.path.isfile(file) else f"{module}:{name}"


def translate_engine(run: Translation) -> None:
    if not run.flag("use_vllm", bool):
        if run.given("use_vllm") and run.is_of_a_run:
            run.values |= {"vllm_num_engines": 0, "vllm_server_urls": [], "single_gpu_mode": False}
        return
    if run.setting("vllm_num_engines", int) or run.setting("vllm_server_urls", list[str]):
        return  # Our own settings say where it runs.
    mode = run.flag("vllm_mode", str, "colocate")
    if mode == "server":
        host = run.flag("vllm_server_host", str, "0.0.0.0").replace("0.0.0.0", "127.0.0.1")
        url = run.flag("vllm_server_base_url", str) or f"http://{host}:{run.flag('vllm_server_port', int, 8000)}"
        run.give("vllm_server_urls", [url.rstrip("/")], "use_vllm")
    elif mode == "colocate":
        run.give("vllm_num_engines", 1, "use_vllm")
        # An engine can share a GPU only with a lone learner. Otherwise it gets GPUs of its own.
        learners = sum(run.setting("num_learners_per_node", list[int], [])) or run.flag("num_processes", int, 1)
        if is_launched():
            learners = launched_learners()[0]
        is_alone = learners == run.setting("num_nodes", int, 1) == run.setting("vllm_tensor_parallel_size", int, 1) == 1
        if is_alone and "single_gpu_mode" not in run.values:
            run.give("single_gpu_mode", True, "use_vllm")
    else:
        raise InputError(f"vllm_mode must be colocate or server, but got {mode!r:.80}.")
