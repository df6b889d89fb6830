"""A run's config.yaml: every setting, with what the machine implied apart from the rest."""

import logging
from typing import Any

import yaml

from open_rl.errors import InputError
from open_rl.files import set_aside, write_file
from open_rl.files.yaml_text import read_stored_settings
from open_rl.secrecy import hidden
from open_rl.stored import migrations
from open_rl.stored.folder import RunFolder
from open_rl.stored.forms import FORMAT_VERSION
from open_rl.stored.record import Identity

log = logging.getLogger(__name__)

_ABOUT_IMPLIED = """
# What this machine made of the settings that are unset above. It is only a record: each start chooses them anew.
"""


def write_config(identity: Identity, folder: RunFolder) -> None:
    """Writes config.yaml. Call it before the first run.json is written: until then, a config.yaml is the user's."""
    if folder.config.exists() and not folder.record.exists():
        given = set_aside(folder.config, "given")
        log.warning("%s is replaced by the resolved settings; yours are in %s.", folder.config, given)
    chosen = {"format_version": FORMAT_VERSION, **identity.settings, **dict.fromkeys(identity.implied)}
    implied = {name: identity.settings[name] for name in identity.implied}
    write_file(folder.config, _as_yaml(chosen) + _ABOUT_IMPLIED + _as_yaml({"implied": implied}))


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)


def chosen_settings(content: dict[str, Any], path: object) -> dict[str, Any]:
    """Returns the settings in any config file: one that a run has written, or the user's own."""
    return _split(content, path)[0]


def resolved_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns the settings as the run last used them, without any secret that the file may hold."""
    record = folder.read_record()
    if record and record.identity.settings:  # It has the same, and JSON is far quicker to read.
        return dict(record.identity.settings)
    try:
        content = read_stored_settings(folder.config) if folder.config.exists() else None
    except yaml.YAMLError:
        raise InputError(f"{folder.config} is not valid YAML. Mend or remove it.") from None
    chosen, implied = _split(content if isinstance(content, dict) else {}, folder.config)
    return {name: hidden(value) for name, value in (chosen | implied).items()}


def _split(content: dict[str, Any], path: object) -> tuple[dict[str, Any], dict[str, Any]]:
    if not str(content.get("format_version", 1)).isdecimal():
        raise InputError(f"{path}: format_version must be a whole number. Mend or remove that line.")
    chosen = dict(migrations.config(content, path))
    implied = chosen.pop("implied", None) if chosen.pop("format_version", None) else None
    return chosen, implied if isinstance(implied, dict) else {}
