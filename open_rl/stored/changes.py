"""Finds how a start differs from the run that it would continue."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from open_rl.files.lookup import is_placeholder
from open_rl.stored import earlier_releases, effects
from open_rl.stored.effects import Effect
from open_rl.stored.record import Content, Identity

RawRows = Callable[[str], tuple[Iterable[dict[str, Any]], set[str]]]
"""Gives the rows of the training or the eval data, by that setting's name, and the remarks on how they were read."""

_LONGEST_VALUE = 200


class Change(NamedTuple):
    name: str
    was: str
    now: str
    effect: Effect

    def __str__(self) -> str:
        return f"{self.name} was {self.was}, and is now {self.now}"


def compare(before: Identity, now: Identity, raw_rows: RawRows) -> list[Change]:
    """Returns every difference. An input is compared by its content where both sides have that, and else by name."""
    by_content = [name for name in now.contents if name in before.contents]
    changes = []
    for name in by_content:
        if not _is_same(before.contents[name], now.contents[name]):
            changes.append(_of_content(name, before, now, raw_rows))
    changes += _of_settings(before, now, left_out=by_content)
    changes = [_milder_for_a_watcher(change, before, now) for change in changes]
    if before.release != now.release:
        changes.append(Change("open-rl", before.release, now.release, Effect.NOTED))
    for name, was, became in earlier_releases.corrections_since(before.reader, before.settings):
        changes.append(Change(name, was, became, Effect.NOTED))
    return changes


def strongest(changes: list[Change]) -> Effect:
    return max((change.effect for change in changes), default=Effect.NONE)


def listed(changes: Iterable[Change]) -> str:
    return "; ".join(map(str, changes))


def _is_same(was: Content, now: Content) -> bool:
    """Compares two fingerprints. The part after a slash counts only where both have one."""
    return all(old == new for old, new in zip(was.fingerprint.split("/"), now.fingerprint.split("/"), strict=False))


def _milder_for_a_watcher(change: Change, before: Identity, now: Identity) -> Change:
    """Lowers the effect of a change to a shipped callback that leaves training alone."""
    callback = ".".join(change.name.split(".")[:2])
    classes = {str(flat_settings(side.settings).get(callback)) for side in (before, now)} - {"None"}
    if callback.startswith("callbacks.") and classes and all(name.endswith(effects.WATCHERS) for name in classes):
        return change._replace(effect=min(change.effect, Effect.RESULT))
    return change


def _of_content(name: str, before: Identity, now: Identity, raw_rows: RawRows) -> Change:
    was, became = before.contents[name], now.contents[name]
    if name in (effects.DATA, effects.EVAL_DATA) and _is_only_read_otherwise(name, before, now, raw_rows):
        corrected = f"{became.description}, since this release reads the same rows more correctly"
        return Change(name, was.description, corrected, Effect.NOTED)
    if name.startswith(effects.VARIABLES_OF):
        setting = name.removeprefix(effects.VARIABLES_OF)
        in_both = setting in before.contents and setting in now.contents
        has_only_moved = in_both and _is_same(before.contents[setting], now.contents[setting])
        effect = Effect.NONE if has_only_moved else effects.of_setting(setting)
        return Change(setting, _described(was), _described(became), effect)
    # Two objects from Python may share a name, as all lambdas do, and have nothing else in common.
    is_edited = was.description == became.description and not is_placeholder(became.description)
    effect = effects.OF_CONTENTS.get(name, Effect.REPAIR if is_edited else Effect.LEARNING)
    described = _described(became)
    has_gained_an_adapter = "+" in became.fingerprint and "+" not in was.fingerprint  # BASE+ADAPTER
    if name == effects.MODEL and has_gained_an_adapter:
        described += ", with an adapter (to go on without, name a copy of the model that lacks adapter_config.json)"
    return Change(name, _described(was), described, effect)


def _described(content: Content) -> str:
    if content.fingerprint in ("", content.description):
        return content.description
    return f"{content.description} (content {content.fingerprint})"


def _is_only_read_otherwise(name: str, before: Identity, now: Identity, raw_rows: RawRows) -> bool:
    """Whether the data's prompts differ only because another version of our code has read the same rows."""
    if before.reader == now.reader:
        return False
    if any(effects.own_name(change.name) in effects.READING for change in _of_settings(before, now, left_out=[])):
        return False
    stored, digest = before.contents[name].raw_rows, now.contents[name].raw_rows
    if stored is not None:
        return stored == digest
    return earlier_releases.may_have_had_these_rows(name, before.reader, before.settings, now.settings, *raw_rows(name))


def _of_settings(before: Identity, now: Identity, left_out: list[str]) -> Iterator[Change]:
    old, new = flat_settings(before.settings), flat_settings(now.settings)
    for name in {**new, **old}:
        if name.startswith("tasks."):  # Where a task has no value of its own, the flat one holds.
            for side in (old, new):
                side.setdefault(name, side.get(effects.own_name(name)))
        # A setting that only one release has, or whose value was not stored, cannot be compared.
        is_callback = name.startswith("callbacks.")
        is_known = ("callbacks" in before.settings) if is_callback else (name in old and name in new)
        was, became = _shown(old.get(name)), _shown(new.get(name))
        if not is_known or name in left_out or was == became or old.get(name) == new.get(name):
            continue
        effect = effects.of_setting(name)
        if name in before.implied and name in now.implied:
            effect = min(effect, Effect.NOTED)
        elif is_callback and name.count(".") == 1 and "off" not in (was, became):
            effect = Effect.LEARNING  # A class of the user's, perhaps in the place of a built-in one.
        yield Change(name, _shortened(was), _shortened(became), effect)


def flat_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings without nesting.

    A callback's class is `callbacks.NAME`, its fields `callbacks.NAME.FIELD`, and a task's own `tasks.NAME.SETTING`.
    """
    flat = {name: value for name, value in settings.items() if name not in ("callbacks", "tasks")}
    for task, own in settings.get("tasks", {}).items():
        flat |= {f"tasks.{task}.{name}": value for name, value in own.items()}
    for callback, override in settings.get("callbacks", {}).items():
        if override is None or override is False:
            override = "off"
        fields = override if isinstance(override, dict) else {"class": override}
        for name, value in fields.items():
            flat[f"callbacks.{callback}" if name == "class" else f"callbacks.{callback}.{name}"] = value
    return flat


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
