"""Describes a planned run by all that it is made of, so that a later start can tell whether it is the same run."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from open_rl.config import Config
from open_rl.config.tasks import TaskSettings
from open_rl.data.chat import PromptEncoder
from open_rl.errors import InputError
from open_rl.files import short_digest
from open_rl.model.fingerprint import files_fingerprint, model_content
from open_rl.model.lora import AdapterSpec
from open_rl.model.source import ModelSource
from open_rl.run.code_fingerprint import code_content
from open_rl.run.feed import DataFacts
from open_rl.run.plan import Plan
from open_rl.secrecy import REFERENCE, scrubbed
from open_rl.stored import effects
from open_rl.stored.changes import flat_settings
from open_rl.stored.forms import MACHINE_SETTINGS
from open_rl.stored.record import UNSET, Content, Identity
from open_rl.stored.resume import Request

_before_a_run: dict[str, Any] = {}
"""Maps a code fingerprint, or a callback's fields, as a run in this process left them to what they were before."""


def request_of(plan: Plan) -> Request:
    config = plan.config
    code, callbacks = _code_as_it_was_given(config)
    contents = _models(plan) | _prompts(plan) | code | _variables(config)
    identity = Identity(
        contents={name: each._replace(description=scrubbed(each.description)) for name, each in contents.items()},
        settings=config.values_to_store() | {"callbacks": config.variables.as_written("callbacks", callbacks)},
        implied=[name for name in MACHINE_SETTINGS if name in config.unset],
        defaults=dict(config.defaults),
        reader=plan.feed.reader[:16],
        release=_release(),
    )

    def raw_rows(name: str) -> tuple[Iterator[dict[str, Any]], set[str]]:
        parts = (plan.feed.trained if name == effects.DATA else plan.feed.evaluated).parts
        rows = (row for part in parts for _, row in part.source.rows())
        return rows, {remark for part in parts for remark in part.remarks}

    saving = config.checkpoint
    return Request(identity, plan.steps, raw_rows, saving.resume_from_checkpoint, saving.checkpoint_state_dir)


@contextlib.contextmanager
def remembering_objects(config: Config) -> Iterator[None]:
    """Remembers how the run changes the objects that it was given, such as a callback's counter.

    If the same objects are given to a later run in this process, they then count as unchanged.
    """
    code, callbacks = _code_as_it_was_given(config)
    try:
        yield
    finally:
        # A file that was edited meanwhile is no change of the run's own, and may not even parse.
        with contextlib.suppress(InputError, OSError):
            for name, content in _code(config).items():
                if content.fingerprint.partition("/")[0] == code[name].fingerprint.partition("/")[0]:
                    _before_a_run[repr(content)] = code[name]
        for name, fields in config.values()["callbacks"].items():
            _before_a_run[_callback_key(config, name, fields)] = callbacks[name]


def _code_as_it_was_given(config: Config) -> tuple[dict[str, Content], dict[str, Any]]:
    code = {name: _before_a_run.get(repr(content), content) for name, content in _code(config).items()}
    callbacks = {}
    for name, fields in config.values()["callbacks"].items():
        callbacks[name] = _before_a_run.get(_callback_key(config, name, fields), fields)
    return code, callbacks


def _callback_key(config: Config, name: str, fields: Any) -> str:
    return repr([id(config.run.callbacks[name]), fields])


def _release() -> str:
    try:
        return importlib.metadata.version("open-rl")
    except importlib.metadata.PackageNotFoundError:
        return "a checkout that is not installed"


def _models(plan: Plan) -> dict[str, Content]:
    def beside_the_policy(source: ModelSource | None) -> Content:
        return UNSET if source is None or source is plan.source else model_content(source)

    policy = model_content(plan.source)
    return {
        effects.MODEL: policy,
        effects.LORA: _of_lora(plan.lora),
        effects.REFERENCE: beside_the_policy(plan.reference_source),
        "teacher_name_or_path": beside_the_policy(plan.teacher_source),
        "critic_name_or_path": beside_the_policy(plan.critic_source),
        **{
            _key(task, "reward_model_path"): _of_reward_model(task.reward.reward_model_path)
            for task in plan.config.tasks
        },
    }


def _key(task: TaskSettings, setting: str) -> str:
    return f"{task.label}.{setting}" if task.label else setting


def _of_lora(spec: AdapterSpec | None) -> Content:
    return Content(short_digest(json.dumps([spec.rank, spec.alpha, spec.targets])), str(spec)) if spec else UNSET


def _of_reward_model(name: str | None) -> Content:
    if name is None:
        return UNSET
    # The scorer has loaded it, so a hub model's files are in the cache.
    from transformers.utils import cached_file

    config = Path(str(cached_file(str(Path(name).expanduser()), "config.json", local_files_only=True)))
    weights = sorted([*config.parent.glob("*.safetensors"), *config.parent.glob("pytorch_model*.bin")])
    return Content(files_fingerprint(config, weights), name)


def _prompts(plan: Plan) -> dict[str, Content]:
    encoder = plan.encoder
    seed = str(plan.config.run.seed)
    stop_ids = str(list(plan.stop_ids))
    system_prompts = plan.feed.system_prompts
    system_prompt = "\0".join(each or "" for each in system_prompts) if set(system_prompts) != {None} else None
    return {
        effects.DATA: _of_data(plan.feed.trained),
        effects.EVAL_DATA: _of_data(plan.feed.evaluated),
        effects.SEED: Content(seed, seed),
        effects.TOKENIZER: Content(_tokenizer_fingerprint(encoder), "the tokenizer"),
        effects.TEMPLATE: Content(_template_fingerprint(encoder), "the template"),
        effects.SYSTEM_PROMPT: UNSET if system_prompt is None else Content(short_digest(system_prompt), "a text"),
        effects.STOP_IDS: Content(stop_ids, stop_ids),
    }


def _of_data(data: DataFacts) -> Content:
    raw_rows = short_digest(" ".join(part.raw_digest for part in data.parts))
    return Content(data.fingerprint, data.description, raw_rows)


def _template_fingerprint(encoder: PromptEncoder) -> str:
    """Digests the template that exports get. A tokenizer may have several, by name."""
    template = encoder.template_to_export or encoder.tokenizer.chat_template or ""
    return short_digest(template if isinstance(template, str) else json.dumps(template, sort_keys=True))


def _tokenizer_fingerprint(encoder: PromptEncoder) -> str:
    """Digests the vocabulary and merges. Each version of transformers writes the rest of the file in its own way."""
    backend = getattr(encoder.tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges") if backend else None
    return short_digest(json.dumps([sorted(encoder.tokenizer.get_vocab().items()), merges]))


def _variables(config: Config) -> dict[str, Content]:
    """Digests each setting that reads `${env:NAME}`, since only the reference is stored. Credentials do not count."""
    stored = flat_settings(config.values_to_store())
    values = flat_settings(config.values_without_credentials())
    contents = {}
    for name, written in stored.items():
        if references := [match[0] for match in REFERENCE.finditer(json.dumps(written))]:
            digest = short_digest(json.dumps(values[name], sort_keys=True))
            contents[effects.VARIABLES_OF + name] = Content(digest, ", ".join(references))
    return contents


def _code(config: Config) -> dict[str, Content]:
    contents = {name: code_content(getattr(config.algorithm, name)) for name in ("advantage_estimator", "loss_fn")}
    for task in config.tasks:
        episodes = task.episodes
        own = {
            "reward_fn": code_content(task.reward.reward_fn, task.reward.reward_kwargs),
            "tools": code_content(episodes.tools, episodes.tool_configs),
            "environment_factory": code_content(episodes.environment_factory),
            "agent_fn": code_content(episodes.agent_fn),
            "environment_kind": code_content(episodes.environment_kind),
        }
        contents |= {_key(task, name): content for name, content in own.items()}
    for name, override in config.run.callbacks.items():
        callback, fields = (override.get("class"), override) if isinstance(override, Mapping) else (override, None)
        if callback:
            contents[f"callbacks.{name}"] = code_content(callback, fields)
    return contents
