"""Merges a config file and the overrides on top of it, and keeps a peer's flags apart from our settings."""

from collections.abc import Mapping
from typing import Any

from open_rl.config.file import ConfigFile
from open_rl.config.foreign import refuse_foreign
from open_rl.config.names import EVAL_SETTINGS, LENGTHS, canonical_name
from open_rl.config.tasks import merge_tasks
from open_rl.config.translation import Peer, Translation
from open_rl.errors import InputError


def merge_layers(file: ConfigFile, overrides: Mapping[str, Any], peer: Peer) -> Translation:
    """Returns the file's settings and flags with the overrides on top, ready for the peer to translate."""
    # What we wrote ourselves has our names, also where the peer has the same name for something else.
    file_has_our_names = file.is_recipe or file.is_of_a_run
    values, flags = _split_settings_from_flags(file.values, Peer() if file_has_our_names else peer)
    own_values, own_flags = _split_settings_from_flags(overrides, peer)

    callbacks = _merge_callbacks(values.get("callbacks") or {}, own_values.get("callbacks") or {})
    tasks = _merged_tasks(file.values, overrides)
    files_tasks = _merged_tasks(file.values)
    _refuse_what_every_task_replaces(own_values, tasks, files_tasks)
    for name in _replaced_by(own_values, values):
        values.pop(name, None)
    merged = {**values, **own_values}
    if "callbacks" in merged:
        merged["callbacks"] = callbacks
    if tasks:
        merged["tasks"] = tasks
    return Translation(
        values=merged,
        flags={**flags, **own_flags},
        preset=dict(peer.preset),
        overriding_values=set(own_values),
        overriding_flags=set(own_flags),
        files_tasks=files_tasks,
        is_of_a_run=file.is_of_a_run,
    )


def _merged_tasks(*layers: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for layer in layers:
        if "tasks" in layer:
            tasks = {} if layer["tasks"] is None else merge_tasks(tasks, layer["tasks"])
        for name, value in layer.items():
            if name.startswith("tasks."):
                task, _, setting = name.removeprefix("tasks.").partition(".")
                tasks = merge_tasks(tasks, {task: {setting: value} if setting else value})
    return tasks


def _refuse_what_every_task_replaces(
    flat: dict[str, Any], tasks: dict[str, dict[str, Any]], files_tasks: dict[str, dict[str, Any]]
) -> None:
    """A flag wins over the file, and a task's setting over a flat one. Here the two rules would collide."""
    for name in flat:
        if tasks and all(name in files_tasks.get(task, ()) for task in tasks):
            raise InputError(f"{name} has no effect, since every task has its own. Set tasks.NAME.{name}.")


def _replaced_by(overrides: dict[str, Any], values: dict[str, Any]) -> list[str]:
    """Returns the file's settings that the overrides replace under another name, or leave without a purpose."""
    replaced: list[str] = []
    if any(overrides.get(name) for name in LENGTHS):
        replaced += [*LENGTHS, "last_step_updates"]
    if overrides.keys() & {"warmup_steps", "warmup_ratio"}:
        replaced += ["warmup_steps", "warmup_ratio"]
    eval_data = overrides.get("dataset_mixer_eval_list", True)
    if eval_data is None or eval_data == []:
        replaced.append("dataset_mixer_eval_list_splits")
        if not {**values, **overrides}.get("holdout_share"):
            replaced += EVAL_SETTINGS
    return replaced


def _split_settings_from_flags(layer: Mapping[str, Any], peer: Peer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns our settings by their proper names, with `callbacks.NAME.FIELD` folded in, and the peer's flags."""
    layer = {name: value for name, value in layer.items() if name.partition(".")[0] != "tasks"}
    refuse_foreign(name for name in layer if not peer.flag_of(name))
    values: dict[str, Any] = {}
    flags: dict[str, Any] = {}
    for name, value in layer.items():
        if flag := peer.flag_of(name):
            flags[flag] = value if flag == name.replace("-", "_") else False  # As in --no_FLAG.
        elif not name.startswith("callbacks."):
            values[canonical_name(name)] = value
    for name, value in layer.items():
        if name.startswith("callbacks."):
            callback, _, field = name.removeprefix("callbacks.").partition(".")
            override = {callback: {field: value} if field else value}
            values["callbacks"] = _merge_callbacks(values.get("callbacks") or {}, override)
    return values, flags


def _merge_callbacks(base: Any, overrides: Any) -> dict[str, Any]:
    if not isinstance(base, Mapping) or not isinstance(overrides, Mapping):
        raise InputError("callbacks must map names to callbacks, for example {eval: null, mine: {class: my.py:Mine}}.")
    merged = dict(base)
    for name, override in overrides.items():
        name = str(name)
        earlier = merged.get(name)
        if isinstance(earlier, Mapping) and isinstance(override, Mapping):
            same_class = "class" not in override or override["class"] == earlier.get("class")
            override = {**earlier, **override} if same_class else override
        elif override is None and earlier is not None and (not isinstance(earlier, Mapping) or "class" in earlier):
            override = {"class": None}  # A plain null would be taken for a misspelt name of a built-in one.
        merged[name] = override
    return merged
