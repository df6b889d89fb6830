"""Builds a run's callbacks: the built-in ones from the flat settings, then the run's overrides on top."""

import contextlib
import dataclasses
import inspect
import os
import typing
from collections.abc import Mapping
from typing import Any

from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.train.callbacks import Callback

from open_rl.callbacks.beaker import BeakerProgress
from open_rl.callbacks.beaker_result import BeakerResult
from open_rl.callbacks.checkpointer import PruningCheckpointer
from open_rl.callbacks.eval import EvalCallback
from open_rl.callbacks.gap_guard import GapGuardCallback
from open_rl.callbacks.health import HealthCallback
from open_rl.callbacks.held_out import HeldOutCallback
from open_rl.callbacks.hf_export import HFExportCallback
from open_rl.callbacks.metrics import MetricsCallback
from open_rl.callbacks.progress import ProgressCallback
from open_rl.callbacks.reference import ReferenceCallback
from open_rl.callbacks.remote_copy import RemoteCopyCallback
from open_rl.callbacks.report import ReportCallback
from open_rl.callbacks.slack import SlackAlerts
from open_rl.callbacks.stock import adapt
from open_rl.callbacks.tensorboard import TensorBoardTracker
from open_rl.callbacks.timing import TimingCallback
from open_rl.callbacks.traces import TracesCallback
from open_rl.callbacks.wandb import WandBTracker
from open_rl.callbacks.weight_sync import WeightSyncCallback
from open_rl.config import Config
from open_rl.errors import InputError, suggest
from open_rl.files.lookup import load_object
from open_rl.settings import Settings, convert, refuse
from open_rl.stored.folder import RunFolder


@dataclasses.dataclass
class BuiltIn:
    """A built-in callback's class, with the fields that the flat settings give it."""

    kind: type[Callback]
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    needs: str | None = None
    """Set when this run has no use for the callback: the setting that would give it one."""


def built_ins(config: Config) -> dict[str, BuiltIn]:
    saving = config.checkpoint
    remote = saving.remote_checkpoint_dir
    needs_vllm = None if config.engine.uses_vllm else "vllm_num_engines or vllm_server_urls"
    tracking = config.tracking
    is_on_beaker = "BEAKER_JOB_ID" in os.environ
    project = tracking.wandb_project or os.environ.get("WANDB_PROJECT", "open_rl")
    wandb = {
        "project": project,
        "entity": tracking.wandb_entity,
        "name": config.run.name,
    }
    wandb["group"] = tracking.wandb_group_name or config.run.exp_name
    traces = config.run.rollouts_save_path and os.path.join(config.run.rollouts_save_path, config.run.name)
    has_result = is_on_beaker and tracking.try_auto_save_to_beaker
    moving = {name: getattr(config.algorithm, name) for name in ("ref_policy_update_freq", "alpha")}
    known = {
        "weight_sync": BuiltIn(WeightSyncCallback, needs=needs_vllm),
        "gap_guard": BuiltIn(GapGuardCallback, needs=needs_vllm),
        "eval": BuiltIn(EvalCallback, dataclasses.asdict(config.eval)),
        "reference": BuiltIn(ReferenceCallback, moving, None if config.algorithm.uses_reference else "beta above 0"),
        "hf_export": BuiltIn(HFExportCallback, dataclasses.asdict(config.export)),
        "beaker_result": BuiltIn(
            BeakerResult, needs=None if has_result else "a Beaker job and try_auto_save_to_beaker"
        ),
        "traces": BuiltIn(TracesCallback, {"folder": traces}, None if config.run.save_traces else "save_traces"),
        "checkpointer": BuiltIn(
            PruningCheckpointer,
            {"save_interval": saving.checkpoint_state_freq, "max_checkpoints": saving.keep_last_n_checkpoints},
        ),
        "remote_copy": BuiltIn(RemoteCopyCallback, {"url": remote}, None if remote else "remote_checkpoint_dir"),
        "metrics": BuiltIn(MetricsCallback),
        "wandb": BuiltIn(WandBTracker, wandb, None if tracking.with_tracking else "with_tracking"),
        "tensorboard": BuiltIn(TensorBoardTracker, needs=None if tracking.with_tensorboard else "with_tensorboard"),
        "slack": BuiltIn(
            SlackAlerts, {"name": config.run.name}, None if tracking.send_slack_alerts else "send_slack_alerts"
        ),
        "beaker": BuiltIn(BeakerProgress, {"description": config.run.name}, None if is_on_beaker else "a Beaker job"),
        "report": BuiltIn(ReportCallback),
        "progress": BuiltIn(ProgressCallback),
        "health": BuiltIn(HealthCallback),
        "timing": BuiltIn(TimingCallback),
    }
    if config.supervised.is_used:
        known["eval"].kind = HeldOutCallback  # It gives an engine the weights itself, and only when it samples.
        for name in ("weight_sync", "gap_guard", "reference", "traces", "health"):
            known[name].needs = "objective rl"
    return known


def build_callbacks(config: Config) -> dict[str, Callback]:
    known = built_ins(config)
    overrides = config.run.callbacks
    callbacks = {}
    for name in {**known, **overrides}:
        try:
            if (callback := _build(name, known, overrides.get(name, {}))) is not None:
                callbacks[name] = adapt(callback)
        except (TypeError, ValueError, OLMoConfigurationError) as error:
            raise InputError(f"callbacks.{name}: {error}") from error
    saves = "checkpointer" in callbacks and getattr(callbacks["checkpointer"], "enabled", True)
    for name in config.checkpoint.changed("checkpoint_state_dir", "remote_checkpoint_dir"):
        if not saves:
            raise InputError(f"{name} is given, but the checkpointer is switched off. Remove one of the two.")
    if "hf_export" not in callbacks:
        config.export.refuse_unused(["push_to_hub"], "while hf_export is switched off")
    if isinstance(evals := callbacks.get("eval"), EvalCallback) and not config.has_eval:
        refuse(evals.unused_without_data())
    return callbacks


def announce_failure(config: Config, error: BaseException, folder: RunFolder) -> None:
    """Tells Slack, if the run has that callback. This needs no trainer, so it also serves for a failed start."""
    try:
        slack = _build("slack", built_ins(config), config.run.callbacks.get("slack", {}))
    except (TypeError, ValueError):
        return  # Then this is the failure, and the caller shows it.
    if isinstance(slack, SlackAlerts):
        step = 0
        with contextlib.suppress(InputError, OSError, KeyError, TypeError):  # The failure may be about this file.
            step = max(0, folder.last_logged_step())
        slack.announce_failure(error, config.run.name, step)


def _build(name: str, known: dict[str, BuiltIn], override: Any) -> Callback | None:
    built_in = known.get(name)
    if isinstance(override, Callback):
        return override
    if override is None or override is False:
        if built_in is None:
            raise InputError(
                f"there is no such callback to switch off.{suggest(name, known)} Built in: {', '.join(known)}."
            )
        return None
    if isinstance(override, str | type):
        override = {"class": override}
    if not isinstance(override, Mapping):
        raise InputError(f"give null, a mapping of fields, or an OLMo-core Callback, but got {override!r:.80}.")
    if override == {"class": None}:
        return None
    fields = dict(override)
    kind = fields.pop("class", None)
    if kind is None:
        if built_in is None:
            raise InputError(
                f"there is no such callback.{suggest(name, known)} Built in: {', '.join(known)}. "
                "To add your own, give its class as file.py:Name."
            )
        if built_in.needs:
            if fields:
                raise InputError(f"this run has no such callback. It needs {built_in.needs}.")
            return None
        kind = built_in.kind
    kind = load_object(kind, "class") if isinstance(kind, str) else kind
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise InputError(f"{kind!r:.80} must be a subclass of olmo_core.train.callbacks.Callback.")
    inherited = built_in.fields if built_in and issubclass(kind, built_in.kind) else {}
    return _instantiate(kind, {**inherited, **fields})


def _instantiate(kind: type[Callback], fields: dict[str, Any]) -> Callback:
    parameters = inspect.signature(kind).parameters
    priority = None if "priority" in parameters else convert("priority", fields.pop("priority", None), int | None)
    names = [name for name in parameters if not name.startswith("_")]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in fields.keys() - set(names):
            raise InputError(
                f"{kind.__name__} has no field {name}.{suggest(name, names)} It has: {', '.join([*names, 'priority'])}."
            )
    try:
        types = typing.get_type_hints(kind if dataclasses.is_dataclass(kind) else kind.__init__)
    except NameError:  # Annotations may name what is imported for type checkers only.
        types = {}
    callback = kind(**{name: convert(name, value, types.get(name, Any)) for name, value in fields.items()})
    if isinstance(callback, Settings):
        refuse(callback.unused())
    if priority is not None:
        vars(callback)["priority"] = priority
    return callback
