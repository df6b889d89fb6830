"""A run's config.yaml: the settings as they were resolved, and how a later start differs from them."""

import logging
from typing import Any

import yaml

from open_rl.config import Config
from open_rl.files import set_aside, write_file
from open_rl.run_folder import RunFolder
from open_rl.yaml_files import read_stored_settings

log = logging.getLogger(__name__)


def write_config(config: Config, folder: RunFolder) -> None:
    """Records the settings, and says which ones a resume has changed."""
    text = config.to_yaml()
    if folder.config.exists() and not folder.record.exists():
        log.warning(
            "%s is replaced by the resolved settings; yours are in %s.",
            folder.config,
            set_aside(folder.config, "given"),
        )
    else:
        for name, (before, now) in changed_settings(config, folder).items():
            log.info("%s changes from %s to %s.", name, before, now)
    write_file(folder.config, text)


def changed_settings(config: Config, folder: RunFolder) -> dict[str, tuple[Any, Any]]:
    """Returns the stored value and the present one of each setting that differs."""
    try:
        before = read_stored_settings(folder.config) if folder.config.exists() else None
    except yaml.YAMLError:
        before = None
    if not isinstance(before, dict):
        return {}
    now = config.values()
    return {name: (before[name], value) for name, value in now.items() if before.get(name, value) != value}
