"""Brings what earlier releases stored up to date as it is read. No other module knows that older forms existed.

A function that is named after a form takes it in any version, and returns today's. It changes no stored file.
Releases 0.1.0 and 0.2.0 both wrote version 1, the second with more in it.
"""

import functools
import io
import itertools
import json
import pickle
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, cast

import yaml

from open_rl.errors import InputError
from open_rl.files import copy_folder, read_json, short_digest, write_file
from open_rl.files.yaml_text import read_stored_settings
from open_rl.secrecy import hidden
from open_rl.stored import forms
from open_rl.stored.forms import FORMAT_VERSION, version_of

_FORMAT_1_FILES = "format_1"
"""The folder in which a run keeps its run.json and config.yaml of version 1, once it has newer ones."""
_ONLY_TASK = "default"
_COPYING = ".copying"
_UNSET = {"fingerprint": "", "description": "unset"}
_AS_FORMAT_1_DID_IT = {
    "raw_reward_arguments": False,
    "prefer_prompt_column": False,
    "last_assistant_turn": "drop",
    "apply_chat_template": "always",
    "gsm8k_needs_marker": False,
    "hold_out_eval": False,
    "filter_eval_rows": True,
    "template_columns": "optional",
    "ignore_images": True,
    "show_choices": False,
    "show_passage": False,
    "tasks": {},
    "sole_environment_is_default": True,
    "num_train_epochs": None,
    "last_step_updates": None,
    "skip_special_tokens": False,
    "advantage_std_correction": 0,
    "advantage_std_epsilon": 1e-8,
    "keep_all_samples": False,
    "shuffle_mini_batches": False,
    "delta": None,
    "kl_max": None,
    "use_bias_correction_kl": False,
    "rho_sequence_product": False,
    "router_aux_loss_coef": 0.0,
    "lr_scheduler_style": "olmo_core",
    "min_lr_rate": 0.1,
    "warmup_steps": 0,
    "decay_bias_and_norm": True,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "replay_sampling_mask": False,
    "router_replay": False,
}
"""Settings that version 1 left unset or did not have, with the values that do today what it did."""


# Configs


@functools.cache
def _format_1_defaults() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("format_1_defaults.yaml").read_bytes())


def config(values: dict[str, Any], path: object) -> dict[str, Any]:
    """Migrates a YAML file of settings, if a run wrote it. Scalars may be typed, or still be text."""
    if version_of(values, path) == FORMAT_VERSION:
        return values
    values = {name: value for name, value in values.items() if name != "read_as_release"}
    if not _was_written_by_a_run(values):
        return values

    values = _with_format_1_behaviour({**_defaults_under(values.get("like")), **values})
    # Release 0.1.0 wrote its default down whatever the engine, and 0.2.0 accepted a size that vLLM did not use.
    is_on_a_gpu = values["model_dtype"] == "bfloat16"
    is_unused = values["vllm_server_urls"] or (values["engine"] == "vllm" and is_on_a_gpu)
    if is_unused or str(values["kv_cache_gib"]) == "2.0":
        values["kv_cache_gib"] = None

    # Unless this was set, no group overtook another.
    if values["max_off_policy_steps"] is None and str(values["async_steps"]) != "0":
        values["max_off_policy_steps"] = values["async_steps"]

    # This was the default, with which the key went to any address. Where it was chosen, it must be chosen again.
    if values["llm_judge_key_variable"] == "OPENAI_API_KEY":
        values["llm_judge_key_variable"] = None

    # Version 1 wrote what the machine implied among the user's own choices.
    implied = {"engine": values["engine"]}
    # Rows of under 4096 tokens tell a CPU from a GPU on which float32 was chosen. In doubt, a value counts as chosen.
    machine = values["model_dtype"], str(values["compile_model"]).lower()
    has_short_rows = str(values["pack_length"]).isdecimal() and int(values["pack_length"]) < 4096
    if machine == ("bfloat16", "true") or (machine == ("float32", "false") and has_short_rows):
        implied |= {"model_dtype": values["model_dtype"], "compile_model": values["compile_model"]}
    return {"format_version": FORMAT_VERSION, **values, **dict.fromkeys(implied), "implied": implied}


def _was_written_by_a_run(values: dict[str, Any]) -> bool:
    """Tells a run's config.yaml of version 1 from a user's own by its size: a run wrote down over 100 settings."""
    has_later_settings = {"hf_repo_overwrite", "hold_out_eval", "ignore_images"} <= values.keys()
    return len(values) > 100 and {"engine", "model_dtype", "compile_model"} <= values.keys() and not has_later_settings


def _defaults_under(like: str | None) -> dict[str, Any]:
    """Returns the defaults of version 1, with the preset `like`."""
    stored = _format_1_defaults()
    defaults = {**stored["defaults"], **stored["presets"].get(like, {})}
    del defaults["read_as_release"]
    defaults["llm_judge_key_variable"] = None
    return _with_format_1_behaviour(defaults)


def _with_format_1_behaviour(values: dict[str, Any]) -> dict[str, Any]:
    unset = {name: value for name, value in _AS_FORMAT_1_DID_IT.items() if values.get(name) is None}
    if values.get("like") == "verl":
        unset.pop("gsm8k_needs_marker", None)  # There it was unset only where it had no effect.
    return values | unset


# Records of runs


def record(content: dict[str, Any], path: Path) -> forms.RecordForm:
    """Migrates the run.json or the checkpoint's open_rl.json at `path`."""
    if version_of(content, path) == FORMAT_VERSION:
        return cast(forms.RecordForm, content)

    identity = {"use_peft": _UNSET, "ref_model_name_or_path": _UNSET, **content["identity"]}
    # A run that 0.1.0 began lacks this entry, also after 0.2.0 has continued it.
    reader = "0.2.0" if identity.pop("read_as_release", None) else "0.1.0"
    if reader == "0.2.0":
        identity |= _what_model_files_tell(path.with_name(forms.MODEL_FILES))

    settings = _format_1_settings(content, path)
    implied = settings.pop("implied", {})
    settings.pop("format_version", None)
    defaults = {}
    for name, default in _defaults_under(settings.get("like")).items():
        # An adapter's shape was stored as it was resolved, and its default was unset.
        if settings.get(name, default) == default or name.startswith("lora_"):
            defaults[name] = default
    if settings.get("async_steps") and settings["max_off_policy_steps"] == settings["async_steps"]:
        defaults["max_off_policy_steps"] = settings["async_steps"]
    return {
        "format_version": FORMAT_VERSION,
        "release": reader,
        "run_id": content["run_id"],
        "output_dir": content["output_dir"],
        "checkpoint_dir": content["checkpoint_dir"],
        "started_from": content["started_from"],
        "planned_steps": content["planned_steps"],
        "finished_at": content["finished_at"],
        "tracking_id": content["tracking_id"],
        "uploaded": [],
        "changes": [],
        "identity": {name: cast(forms.ContentForm, {**entry, "raw_rows": None}) for name, entry in identity.items()},
        "reader": reader,
        "settings": {name: hidden(value) for name, value in (settings | implied).items()},
        "implied": list(implied),
        "defaults": defaults,
    }


def _format_1_settings(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns a record's settings, which version 1 had in the run's config.yaml alone. Without that file, none."""
    folder = path.parent if path.name == forms.RUN_RECORD else _run_folder_of(path.parent, content)
    if folder is None:
        return {}
    for place in (folder / _FORMAT_1_FILES, folder):
        try:
            values = read_stored_settings(place / forms.CONFIG)
        except (OSError, yaml.YAMLError):
            continue
        if isinstance(values, dict) and _was_written_by_a_run(values):
            return config(values, place / forms.CONFIG)
    return {}


def _run_folder_of(checkpoint: Path, content: dict[str, Any]) -> Path | None:
    checkpoint = checkpoint.resolve()
    for folder in (checkpoint.parent.parent, checkpoint.parent, Path(content["output_dir"])):
        try:
            if read_json(folder / forms.RUN_RECORD).get("run_id") == content["run_id"]:
                return folder
        except (OSError, InputError):
            continue
    return None


def _what_model_files_tell(folder: Path) -> dict[str, dict[str, str]]:
    """Returns the template and the stop ids, which version 1 did not record, from the files kept for exports."""
    told = {}
    try:
        if (folder / "chat_template.jinja").is_file():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        else:
            template = read_json(folder / "tokenizer_config.json").get("chat_template", "")
        if isinstance(template, str) and not (folder / "additional_chat_templates").exists():
            told["chat_template_name"] = {"fingerprint": short_digest(template), "description": "the template"}
        has_own_file = (folder / "generation_config.json").is_file()
        stop_ids = read_json(folder / ("generation_config.json" if has_own_file else "config.json")).get("eos_token_id")
        if stop_ids is not None:
            text = str(sorted(set(stop_ids)) if isinstance(stop_ids, list) else [stop_ids])
            told["stop ids"] = {"fingerprint": text, "description": text}
    except (OSError, InputError):
        pass  # A resume does not need these files.
    return told


# Folders of runs


def keep_older_files(folder: Path) -> None:
    """Sets aside copies of a run.json and config.yaml of version 1. Call it before those are replaced."""
    record_file = folder / forms.RUN_RECORD
    if record_file.exists() and version_of(read_json(record_file), record_file) < FORMAT_VERSION:
        for name in (forms.CONFIG, forms.RUN_RECORD):
            if (folder / name).exists() and not (folder / _FORMAT_1_FILES / name).exists():
                write_file(folder / _FORMAT_1_FILES / name, (folder / name).read_bytes())


def run_among_checkpoints(folder: Path, checkpoint_dir: Path) -> Path | None:
    """Returns the run.json of a run that belongs in `folder`, but still lies in its checkpoint folder.

    The launch scripts of version 1 gave ROOT/RUN_NAME as both folders. Today's keep only the checkpoints there.
    """
    earlier = checkpoint_dir / forms.RUN_RECORD
    if (folder / forms.RUN_RECORD).exists() or not earlier.exists():
        return None
    content = read_json(earlier)
    was_both = content.get("output_dir") == content.get("checkpoint_dir")
    is_free = (folder / _COPYING).exists() or {path.name for path in folder.glob("*")} <= {forms.LOCK}
    return earlier if was_both and is_free and folder.resolve().name == checkpoint_dir.resolve().name else None


def copy_run_from_among_checkpoints(folder: Path, checkpoint_dir: Path) -> bool:
    """Copies all of such a run but its checkpoints, and returns whether there was one. A kill only delays that."""
    earlier = run_among_checkpoints(folder, checkpoint_dir)
    if earlier is None:
        return False
    (folder / _COPYING).touch()
    for path in checkpoint_dir.iterdir():
        if path.name in (forms.LOCK, forms.RUN_RECORD) or re.match(r"step\d", path.name):
            continue
        if path.is_symlink():
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).symlink_to(path.resolve())
        elif path.is_dir():
            copy_folder(path, folder / path.name)
        else:
            shutil.copyfile(path, folder / path.name)
    places = {"output_dir": str(folder.resolve()), "checkpoint_dir": str(checkpoint_dir.resolve())}
    write_file(folder / forms.RUN_RECORD, json.dumps(read_json(earlier) | places, indent=2) + "\n")
    (folder / _COPYING).unlink()
    return True


# Evals


def sampling_of_eval(path: Path) -> dict[str, Any] | None:
    """Returns how an eval of version 1 was sampled. Its file does not say, but the settings of its run do."""
    evals = path.absolute().parent
    settings = _format_1_settings({}, evals.with_name(forms.RUN_RECORD)) if evals.name == "evals" else {}
    if not settings:
        return None

    def chosen(for_evals: str, for_training: str) -> float:
        return float(settings[for_training] if settings.get(for_evals) is None else settings[for_evals])

    return {
        "max_tokens": int(chosen("eval_response_length", "response_length")),
        "temperature": chosen("eval_temperature", "temperature"),
        "top_p": chosen("eval_top_p", "vllm_top_p"),
        "top_k": max(0, int(settings.get("top_k") or 0)),
        "stop_strings": list(settings.get("stop_strings") or []),
    }


# Checkpoints


def train_state(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """Migrates a train/rank{N}.pt, or its later copy in after_step.pkl."""
    if version_of(state, path) == FORMAT_VERSION:
        return state
    import numpy as np

    # Release 0.1.0 lacked these.
    queue: dict[str, Any] = {"passed_over": [], "held_sampling": {}, "weights": (np.empty(0, np.int64), np.empty(0))}
    queue |= state["data_loader"]
    of_the_run = {name: queue.pop(name) for name in ("step", "episodes")}
    reductions = {name: None for row in state["pending_metrics"].values() for name in row}
    return {
        **state,
        "format_version": FORMAT_VERSION,
        "data_loader": {**of_the_run, "tasks": {_ONLY_TASK: {**queue, "held_weight": None, "owed": 0.0}}},
        "train_module": {"held_beta": None, **state["train_module"]},
        "pending_reductions": reductions | state.get("pending_reductions", {}),
    }


def after_step(stored: bytes, first_state: dict[str, Any]) -> bytes:
    """Migrates after_step.pkl. `first_state` is the checkpoint's train/rank0.pt, as it is stored."""
    if "format_version" in first_state or first_state.get("after_step_has_checksum"):
        return stored
    # Release 0.1.0 wrote no checksum, but torch's archives have their own.
    archives = pickle.loads(stored)
    content = pickle.dumps(archives)
    if any(zipfile.ZipFile(io.BytesIO(archive)).testzip() for archive in archives):
        return content  # Without a checksum, it counts as damaged.
    return content + forms.BEFORE_CHECKSUM + b"%08x" % zlib.crc32(content)


def unfinished_step(state: dict[str, Any], path: Path) -> forms.UnfinishedStep:
    if version_of(state, path) == FORMAT_VERSION:
        return cast(forms.UnfinishedStep, state)
    rounds: list[list[Any]] = [[{**group, "task": _ONLY_TASK} for group in groups] for groups in state["groups"]]
    progress = dict(state["progress"])
    readings = progress.pop("estimates")
    largest_gap = progress.pop("largest_gap")
    if "sampler/logprob_diff_mean" in progress["by_update"]:
        progress["by_update"] = {**progress["by_update"], "sampler/logprob_diff_max": [largest_gap]}
    samples = [sample for groups in rounds for group in groups for sample in group["samples"]]
    for sample in samples:
        _add_blame(sample)
        _add_roles(sample)
        for turn in sample["turns"]:
            turn["completion"] |= dict.fromkeys(["sampling_mask", "likeliest_ids", "likeliest_logprobs", "routing"])
    for group in itertools.chain(*rounds):
        group["sampling"] |= {"replays_mask": False, "likeliest": 0, "reports_routing": False}
        group["pictures"] = {}
    progress["data"] = [{**datum, "sampling_mask": None, "pictures": [], "routing": None} for datum in progress["data"]]
    progress["pictures"] = {}
    return {
        "format_version": FORMAT_VERSION,
        "samples": {"rounds": rounds, "passed_over": {_ONLY_TASK: rounds[-1][-1].get("passed_over", [])}},
        "advantages": {"readings": readings, "credits": _credits_among(progress["data"], samples)},
        "progress": cast(forms.ProgressForm, progress),
        "skipped": state["skipped"][0],
        "skipped_in_a_row": state["skipped"][1],
    }


def _add_blame(sample: forms.SampleForm) -> None:
    """Version 1 blamed the model only for an answer that broke a verifier."""
    score = sample["score"]
    score["blame"] = score["failure"] and ("model" if score["failure"] == "answer" else "machinery")
    if sample["interaction"]:
        sample["interaction"]["is_models_failure"] = False


def _add_roles(sample: forms.SampleForm) -> None:
    """Version 1 had one role."""
    sample["score"]["roles"] = {}
    if sample["interaction"]:
        sample["interaction"]["turn_roles"] = ["policy"] * len(sample["interaction"]["turn_rewards"])


def _credits_among(data: list[forms.DatumForm], samples: list[forms.SampleForm]) -> list[forms.CreditForm]:
    """Returns each sample's advantages and mask, which version 1 had in the data alone.

    An episode is matched to its sample by its tokens and log-probs.
    """
    import numpy as np

    places = defaultdict(list)
    for place, sample in enumerate(samples):
        completions = [turn["completion"] for turn in sample["turns"]]
        tokens = b"".join(each["token_array"].tobytes() for each in completions)
        logprobs = b"".join(each["logprob_array"].tobytes() for each in completions)
        places[tokens, logprobs].append(place)

    def joined(parts: list[forms.DatumForm], name: str) -> Any:
        arrays = [datum["inputs"][name] for datum in parts]
        return np.concatenate(arrays) if arrays[0].ndim else arrays[0]

    credits: list[forms.CreditForm] = []
    for _, of_one_episode in itertools.groupby(data, lambda datum: datum["episode"]):
        parts = list(of_one_episode)
        tokens = b"".join(datum["targets"].tobytes() for datum in parts)
        if alike := places[tokens, joined(parts, "sampler_logprobs").tobytes()]:
            credits.append(
                {"place": alike.pop(0), "advantages": joined(parts, "advantages"), "mask": joined(parts, "mask")}
            )
    return credits


def model_files(checkpoint: Path) -> Path:
    """Returns the folder with a checkpoint's config and tokenizer."""
    if (checkpoint / forms.MODEL_FILES).is_dir():
        return checkpoint / forms.MODEL_FILES
    # Release 0.1.0 kept them in the run's folder alone.
    content = read_json(checkpoint / forms.CHECKPOINT_RECORD)
    folder = _run_folder_of(checkpoint, content) if {"run_id", "output_dir"} <= content.keys() else None
    if folder is None or not (folder / forms.MODEL_FILES).is_dir():
        raise InputError(
            f"{checkpoint} holds no config and no tokenizer, and its run's folder, {content.get('output_dir')}, is "
            f"gone. Copy that run's {forms.MODEL_FILES} folder into the checkpoint."
        )
    return folder / forms.MODEL_FILES


def server_record(content: dict[str, Any], path: Path) -> forms.ServerRecord:
    if version_of(content, path) < FORMAT_VERSION:
        content = {**content, "format_version": FORMAT_VERSION, "checksums": {}}
    return cast(forms.ServerRecord, content)


# Exports


def export_mark(folder: Path, run_folder: Path | None = None) -> forms.ExportMark | None:
    """Returns the mark of the export in `folder`, or None if that is no export of ours."""
    path = folder / forms.EXPORT_MARK
    if not path.exists():
        # Release 0.1.0 left no mark, so within the run's folder any weights count as an export.
        is_in_the_run = run_folder is not None and folder.is_relative_to(run_folder)
        if not (is_in_the_run and any(folder.glob("model*.safetensors*"))):
            return None
    elif version_of(content := read_json(path), path) == FORMAT_VERSION:
        return cast(forms.ExportMark, content)

    # The mark did not name an adapter's base, but the record of the run around it does.
    base = None
    if folder.name == forms.ADAPTER and (record_file := folder.with_name(forms.RUN_RECORD)).exists():
        model = record(read_json(record_file), record_file)["identity"]["model_name_or_path"]
        base = model["fingerprint"].partition("+")[0]
    return {"format_version": FORMAT_VERSION, "base_fingerprint": base}
