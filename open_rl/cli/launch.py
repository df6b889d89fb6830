"""`open-rl launch`"""

import os
import sys
from pathlib import PurePath

import yaml

from open_rl.cli.flags import config_from, describe_settings, parse_options, split_flags
from open_rl.cluster import job_files
from open_rl.cluster.beaker_job import BeakerSettings, build_spec, fit_job_to_run, is_within, submit
from open_rl.errors import InputError
from open_rl.rewards.selection import VerifierChoice


def describe_options() -> str:
    return describe_settings([BeakerSettings])


def run(arguments: list[str]) -> None:
    if "--" not in arguments[:-1]:
        raise InputError("launch needs a command after --, such as: -- open-rl train CONFIG.yaml")
    options = arguments[: arguments.index("--")]
    command = arguments[arguments.index("--") + 1 :]
    job = parse_options(options, BeakerSettings)
    starts = [
        n + 2
        for n, word in enumerate(command[:-1])
        if PurePath(word).name in ("open-rl", "open_rl") and command[n + 1] == "train"
    ]
    if starts:
        command += _prepare(job, command[starts[0] :])
    else:
        print("Warning: the command is not `open-rl train`, so nothing about it is checked.", file=sys.stderr)
    spec = build_spec(job, command)
    print(yaml.safe_dump(spec.to_json(), sort_keys=False) if job.dry_run else submit(job, spec))


def _prepare(job: BeakerSettings, arguments: list[str]) -> list[str]:
    """Checks the arguments of `open-rl train`, and gives the job their files. Returns the flags to add to them."""
    visible = [*job.mounts, *map(os.path.normpath, job.in_image)]
    config_files = split_flags(arguments)[0]
    if any(is_within(name, visible) and not os.path.exists(name) for name in config_files):
        print(f"Warning: only the job can read {config_files[0]}, so nothing is checked or sent.", file=sys.stderr)
        return []
    config = config_from(arguments)
    VerifierChoice(config.reward)
    flags = []
    for setting, folder in fit_job_to_run(job, job_files.without_unseen_callbacks(config, visible)).items():
        print(f"Warning: {setting} is on no mount, so it becomes {folder}, which Beaker keeps.", file=sys.stderr)
        flags += [f"--{setting}", folder]
    if files := job_files.files_to_send(config, config_files, visible):
        job.env = [*job.env, f"{job_files.VARIABLE}={job_files.pack(files)}"]
        print(f"These travel in the spec, which the workspace can read: {', '.join(files)}.", file=sys.stderr)
    return flags
