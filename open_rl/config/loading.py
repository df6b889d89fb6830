"""Gathers every part's settings from YAML, flags and keyword arguments."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from open_rl.algorithms.supervised_settings import RL, SupervisedSettings
from open_rl.config import recipes
from open_rl.config.config import Config
from open_rl.config.file import ConfigFile, read_config_file
from open_rl.config.layers import merge_layers
from open_rl.config.names import PARTS, SETTINGS, RunSettings
from open_rl.config.objectives import defaults_of
from open_rl.config.presets import peer_of
from open_rl.config.translation import Peer, Translation
from open_rl.config.variables import Variables
from open_rl.errors import InputError
from open_rl.secrecy import keep_secret
from open_rl.settings import convert, declared, default_of


def load_config(
    path: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Config:
    """Returns the settings of the overrides, else of the file, else of the preset of `like`, else the defaults.

    Give an `environment` to check a run that starts elsewhere. It need not have every variable that settings name.
    """
    file = read_config_file(path) if path else ConfigFile({})
    overrides = overrides or {}
    variables = Variables()
    merged = {**file.values, **overrides}
    like = RunSettings(**variables.expand({"like": merged.get("like")}, environment)).like
    objective = SupervisedSettings(
        **variables.expand({"objective": merged.get("objective", RL)}, environment)
    ).objective
    peer = peer_of(like, objective)

    given = merge_layers(file, overrides, peer)
    given.values = variables.expand(given.values, environment)
    given.flags = variables.expand(given.flags, environment)
    keep_secret(variables.stand_ins({**given.values, "flags": given.flags}))  # An error may quote a value.
    peer.resolve(given)
    variables.follow_flags(given.origins)
    if file.is_recipe:
        recipes.fit_to_the_data(file.values, given)
    stored: set[str] = set()
    if file.is_of_a_run:
        stored = file.values.keys() - set(given.overriding_values)
        # The file's own references have been read by now.
        read = {name: value for name, value in given.values.items() if name not in given.overriding_values}
        _keep_the_runs_choices(file.values | read, given)
    config = _with_preset(given, peer, objective)
    config = dataclasses.replace(config, variables=variables, stored=frozenset(stored))
    config.keep_secrets()

    engine = config.engine
    if engine.engine == "vllm" and not (engine.vllm_num_engines or engine.vllm_server_urls):
        config = config.with_values(vllm_num_engines=1)
    unset = frozenset(name for name, value in config.values().items() if value is None or value == [])
    return dataclasses.replace(config, unset=unset)


def _keep_the_runs_choices(stored: dict[str, Any], given: Translation) -> None:
    """Cuts the preset down to the values that had no effect on the stored run whose config.yaml is being read.

    That file already holds what its preset gave it, and a setting that it lacks is newer than the run. An override may
    give the remaining values an effect, as `beta` does to the peer's form of the KL.
    """
    preset, given.preset = given.preset, {}
    preset.pop("async_steps", None)  # Another engine must not make it another run.
    for name, value in preset.items():
        if name in given.overriding_values or given.values.get(name) != stored.get(name):
            continue
        if name in _unused_among({**stored, name: value}):
            given.preset[name] = value
            given.values.pop(name, None)


def _unused_among(values: dict[str, Any]) -> set[str]:
    try:
        return {unused.name for unused, _ in Config(**_parts(values)).unused()}
    except InputError:  # They contradict each other, so the run never had them together.
        return set()


def _with_preset(given: Translation, peer: Peer, objective: str) -> Config:
    """Builds the config on top of the preset. Its values without effect are dropped, and such flags are listed."""
    values = dict(given.values)
    if convert("learning_rate", values.get("learning_rate"), float | None) is None:
        values.pop("learning_rate", None)
    preset = defaults_of(objective, convert("use_peft", values.get("use_peft", False), bool)) | given.preset
    if "warmup_steps" in values:
        preset.pop("warmup_ratio", None)
    for name in values:
        preset.pop(name, None)

    defaults = {}
    for name, field in SETTINGS.items():
        # Where the preset's value has given way to another setting, the user has decided this one too.
        has_given_way = name in peer.preset and name not in preset and not given.is_of_a_run
        is_stored = given.is_of_a_run and name in given.preset
        if not (name in values or has_given_way or is_stored):
            defaults[name] = preset.get(name, default_of(field))

    return Config(
        **_parts({**preset, **values}),
        left_out=tuple(given.left_out),
        origins=given.origins,
        defaults=defaults,
        of_a_preset=frozenset(preset),
    ).settled()


def _parts(values: dict[str, Any]) -> dict[str, Any]:
    parts = {}
    for name, part in PARTS.items():
        parts[name] = part(**{field.name: values[field.name] for field in declared(part) if field.name in values})
    return parts
