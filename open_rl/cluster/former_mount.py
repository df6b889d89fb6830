"""Finds runs that began while a path showed another folder. Release 0.1.0's scripts had a bucket's root at /tmp-3m."""

import os
import sys
from pathlib import Path

from open_rl.config import Config
from open_rl.run_folder import LOCK, RunFolder

VARIABLE = "OPEN_RL_FORMER_MOUNT"
"""PATH:FOLDER, where FOLDER is what PATH used to show."""
_RUN_FOLDERS = ("output_dir", "checkpoint_state_dir")
_INPUTS = ("resume_from_checkpoint", "model_name_or_path", "ref_model_name_or_path", "critic_name_or_path")


def with_former_folders(config: Config) -> Config:
    root, _, former_root = os.environ.get(VARIABLE, "").partition(":")
    values = config.values()
    found = {}
    for name in (*_RUN_FOLDERS, *_INPUTS) if former_root else ():
        path = Path(values[name] or ".")
        if path.exists() or not path.is_relative_to(root):
            continue
        former = former_root / path.relative_to(root)
        is_a_runs = RunFolder(former).record.exists() or (former / LOCK).exists()
        if is_a_runs if name in _RUN_FOLDERS else former.exists():
            print(f"{name} is {former}, where {path} used to lead.", file=sys.stderr)
            found[name] = str(former)
    return config.with_values(**found)
