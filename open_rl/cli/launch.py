"""`open-rl launch`"""

import itertools
import sys
from pathlib import PurePath

from open_rl.cli.flags import config_from, describe_settings, parse_options, split_flags
from open_rl.cluster.beaker_job import BeakerJob
from open_rl.cluster.job import Job
from open_rl.cluster.slurm_job import SlurmJob
from open_rl.config import SETTINGS
from open_rl.errors import InputError
from open_rl.rewards.selection import VerifierChoice
from open_rl.secrecy import secrets_in

BACKENDS: dict[str, type[Job]] = {"beaker": BeakerJob, "slurm": SlurmJob}


def describe_options() -> str:
    return describe_settings([Job]) + "\n" + describe_settings(BACKENDS.values(), left_out=Job.__annotations__)


def run(arguments: list[str]) -> None:
    if "--" not in arguments[:-1]:
        raise InputError("launch needs a command after --, such as: -- open-rl train CONFIG.yaml")
    options = arguments[: arguments.index("--")]
    command = arguments[arguments.index("--") + 1 :]
    named = [word for name, words in split_flags(options)[1] if name == "backend" for word in words]
    backend = Job(backend=named[-1] if named else "beaker").backend
    job = parse_options(options, BACKENDS[backend])
    start = _start_of_train_arguments(command)
    job.refuse_secrets("The command", secrets_in(command[:start]))
    if start is None:
        print("Warning: the command is not `open-rl train`, so nothing about it is checked.", file=sys.stderr)
    else:
        command += _prepare(job, command[start:])
    print(job.describe(command) if job.dry_run else job.submit(command))


def _start_of_train_arguments(command: list[str]) -> int | None:
    """Returns the index of the first word after `open-rl train`, or None if the command is another."""
    for index, (program, subcommand) in enumerate(itertools.pairwise(command)):
        if PurePath(program).name in ("open-rl", "open_rl") and subcommand == "train":
            return index + 2
    return None


def _prepare(job: Job, arguments: list[str]) -> list[str]:
    """Checks the arguments of `open-rl train`. Returns the flags to add to them."""
    config_files, flags = split_flags(arguments)
    for name, words in flags:  # A flag that a later one overrides is in the spec too.
        # Our own names say nothing of secrets: a `key` among them is a column's.
        is_ours = name.replace("-", "_").rpartition(".")[2] in SETTINGS
        job.refuse_secrets(f"--{name}", secrets_in(words if is_ours else {name: words}))
    if any(map(job.is_only_in_the_job, config_files)):
        print(f"Warning: only the job can read {config_files[0]}, so nothing is checked or sent.", file=sys.stderr)
        return []
    config = config_from(arguments, job.known_variables)
    for variable, setting in config.variables.missing.items():
        if variable not in job.secret_variables:
            print(f"{setting} reads {variable}. If the job lacks it, add --env or --secret.", file=sys.stderr)
    for task in config.tasks:
        VerifierChoice(task.reward)
    return job.prepare(config, config_files)
