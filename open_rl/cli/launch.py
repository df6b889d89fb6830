"""`open-rl launch`"""

import sys
from pathlib import Path, PurePath

import yaml

from open_rl.cli.flags import config_from, describe_settings, parse_options, split_flags
from open_rl.cluster.beaker_job import BeakerSettings, build_spec, fit_job_to_run, submit
from open_rl.errors import InputError
from open_rl.lookup import find_file, shipped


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
        for setting, folder in fit_job_to_run(job, config_from(command[starts[0] :])).items():
            print(f"Warning: {setting} is on no mount, so it becomes {folder}, which Beaker keeps.", file=sys.stderr)
            command += [f"--{setting}", folder]
        for name in split_flags(command[starts[0] :])[0]:
            file = (find_file(name, "configs", ".yaml") or Path(name)).resolve()
            if not any(
                file.is_relative_to(folder) for folder in [shipped("configs").resolve(), *map(Path, job.mounts)]
            ):
                print(f"Warning: {name} is not uploaded. The image must hold it at that path.", file=sys.stderr)
    else:
        print("Warning: the command is not `open-rl train`, so nothing about it is checked.", file=sys.stderr)
    spec = build_spec(job, command)
    print(yaml.safe_dump(spec.to_json(), sort_keys=False) if job.dry_run else submit(job, spec))
