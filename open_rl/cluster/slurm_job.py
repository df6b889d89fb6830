"""A command as a Slurm job: checked, written as a batch script, and submitted."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from open_rl.cluster import job_files
from open_rl.cluster.job import Job, by_name, is_within, written_folders
from open_rl.config import Config
from open_rl.errors import InputError, RunError
from open_rl.secrecy import secrets_in
from open_rl.settings import setting

_CORES_PER_GPU = 8
_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_TIME = re.compile(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?")
_SLURMS_TIME = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):00")
# The script depends on these. Each has the option of ours that does its job, if there is one.
_OUR_OPTIONS = {
    "nodes": "--num_nodes",
    "time": "--time_limit",
    "signal": "--save_seconds",
    "cpus-per-task": "--cpus",
    "requeue": "--preemptible",
    "no-requeue": "--no_preemptible",
    **dict.fromkeys(["ntasks", "ntasks-per-node", "array", "wrap"]),
}

# Slurm itself queues a preempted job again only if that is still running when its grace time ends. A cancelled job is
# no longer RUNNING, which is how a stop that the user has asked for is told from the others.
_RUN = """\
queue_again() {{
    if {may_requeue} && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
        echo "Job $SLURM_JOB_ID goes back to the queue." >&2
        scontrol requeue "$SLURM_JOB_ID"
    fi
}}

# Before the time limit, the run is asked to save. If that takes too long, the checkpoint before it has to do.
timer=
stop_in_time() {{
    scancel --signal TERM "$SLURM_JOB_ID"
    {{ sleep {patience} && queue_again; }} &
    timer=$!
}}
trap stop_in_time USR1
trap : TERM

srun --ntasks-per-node 1 --cpus-per-task {cpus} --kill-on-bad-exit=0 --wait 120 {command} &
step=$!
# A signal ends `wait` early.
while kill -0 "$step" 2> /dev/null; do wait "$step"; done
wait "$step"
status=$?
[[ -z $timer ]] || kill "$timer"

if ((status)) && [[ $timer || $(scontrol show job "$SLURM_JOB_ID") =~ [[:space:]]PreemptTime=[0-9] ]]; then
    queue_again
fi
exit "$status"
"""


@dataclass
class SlurmJob(Job):
    """With --backend slurm"""

    partition: str | None = setting(None, "The Slurm partition. Unset, it is the cluster's default.")
    account: str | None = setting(None, "The account to charge. Unset, it is your default one.")
    time_limit: str | None = setting(
        None, "The time for each start: 90m, 8h, 2d or 08:00:00. Unset, it is the partition's."
    )
    save_seconds: int = setting(
        300, "How long before the time limit the run is asked to save.", minimum=20, maximum=65_535
    )
    cpus: int | None = setting(None, f"Cores on each node. Unset, it is {_CORES_PER_GPU} for each GPU.", minimum=1)
    sbatch: list[str] = setting([], "Further options of sbatch, without their dashes: qos=high mem=0 exclusive.")

    @property
    def minutes(self) -> int | None:
        if self.time_limit is None:
            return None
        found = _TIME.fullmatch(self.time_limit) or _SLURMS_TIME.fullmatch(self.time_limit)
        if not found:
            raise InputError(f"--time_limit takes a time such as 90m, 8h, 2d or 08:00:00, but got {self.time_limit}.")
        days, hours, minutes = (int(each or 0) for each in found.groups())
        return (days * 24 + hours) * 60 + minutes

    @property
    def cores(self) -> int:
        return self.cpus or max(2, _CORES_PER_GPU * self.gpus)

    @property
    def known_variables(self) -> dict[str, str]:
        """A Slurm job also inherits the variables of the shell that submits it."""
        inherited = {name: value for name, value in os.environ.items() if name not in self.secret_variables}
        return inherited | self.variables

    def how_to_give_a_secret(self, name: str) -> str:
        return f"--secret {name}=FILE, or export it in this shell"

    def check(self) -> None:
        super().check()
        # Slurm may send its signal a minute early.
        if self.minutes is not None and 60 * (self.minutes - 1) <= self.save_seconds:
            raise InputError(
                f"--time_limit {self.time_limit} leaves no time to train, since the run saves {self.save_seconds} "
                "seconds before it. Raise it, or lower --save_seconds."
            )
        for entry in self.sbatch:
            name, _, value = entry.partition("=")
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise InputError(f"--sbatch takes long options as NAME or NAME=VALUE, such as qos=high, not {name}.")
            if name in _OUR_OPTIONS:
                fix = f"Use {_OUR_OPTIONS[name]}." if _OUR_OPTIONS[name] else "Remove it."
                raise InputError(f"--sbatch cannot set {name}, since the job's script depends on that. {fix}")
            self.refuse_secrets(f"--sbatch {name}", secrets_in({name: value}))
        for name, file in by_name(self.secret).items():
            if not os.path.isfile(os.path.expanduser(file)):  # It is not shown, in case it is the secret itself.
                raise InputError(f"--secret {name} names no file. On Slurm, it takes a file that holds the value.")

    def prepare(self, config: Config, config_files: list[str]) -> list[str]:
        """Checks the run. The nodes see this machine's files, so none is sent."""
        self.fit_to_run(config)
        self.check_saving(config)
        job_files.refuse_missing_files(config, [], "Mend its path.")
        is_shared = self.num_nodes != 1
        if is_shared or not config.checkpoint.remote_checkpoint_dir:
            for name, folder in written_folders(config).items():
                if is_within(os.path.abspath(folder), _NODE_LOCAL_FOLDERS):
                    loss = "the nodes could not share it" if is_shared else "it would be lost with the job"
                    fix = "" if is_shared else ", or set remote_checkpoint_dir"
                    raise InputError(
                        f"{name} is {folder}, which is on one node's own disk, so {loss}. Put it on a shared one{fix}."
                    )
        return ["--num_nodes", str(self.num_nodes)]

    def describe(self, command: list[str]) -> str:
        """Returns the batch script."""
        if command[0] == "open-rl":  # The installation that has checked the settings, whatever the nodes' PATH is.
            command = [sys.executable, "-m", "open_rl", *command[1:]]
        lines = ["#!/bin/bash", *(f"#SBATCH {_for_sbatch(option)}" for option in self._sbatch_options()), ""]
        lines.append(
            "unset NODE_RANK GROUP_RANK MASTER_ADDR MASTER_PORT  # Those of the shell that submits are not ours."
        )
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]
        for name, file in by_name(self.secret).items():
            path = shlex.quote(str(Path(file).expanduser().absolute()))
            lines += [f"{name}=$(cat {path}) || exit 2", f"export {name}"]
        run = _RUN.format(
            command=shlex.join(command),
            cpus=self.cores,
            patience=self.save_seconds - 10,
            may_requeue="true" if self.preemptible else "false",
        )
        return "\n".join([*lines, "", run])

    def submit(self, command: list[str]) -> str:
        # The options are given again, since SBATCH_ variables win over a script's own.
        arguments = ["sbatch", *self._sbatch_options()]
        try:
            done = subprocess.run(arguments, input=self.describe(command), capture_output=True, text=True, check=False)
        except FileNotFoundError:
            raise InputError(
                "There is no sbatch here. Run this on the cluster's login node, or use --dry_run."
            ) from None
        if done.returncode:
            raise RunError(f"Slurm did not take the job: {' '.join(done.stderr.split())}")
        print(done.stderr, end="", file=sys.stderr)
        return done.stdout.strip()

    def _sbatch_options(self) -> list[str]:
        name = re.sub(r"[^\w.-]", "-", self.name or "open_rl")
        values = {
            "job-name": name,
            "nodes": self.num_nodes or 1,
            "ntasks-per-node": 1,
            "cpus-per-task": self.cores,
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "partition": self.partition,
            "account": self.account,
            "time": self.minutes,
            "signal": f"B:USR1@{self.save_seconds}",
            "output": f"{name}-%j.out",
            "open-mode": "append",
        }
        replaced = {entry.partition("=")[0] for entry in self.sbatch}
        if any(option.startswith("gpus") for option in replaced):
            replaced.add("gres")
        own = [f"{option}={value}" for option, value in values.items() if value is not None and option not in replaced]
        options = [f"--{entry}" for entry in (*own, "requeue" if self.preemptible else "no-requeue", *self.sbatch)]
        if broken := next((option for option in options if not option.isprintable()), None):
            raise InputError(f"{broken.partition('=')[0]} has a line break or a control character. Remove that.")
        return options


def _for_sbatch(option: str) -> str:
    """Quotes an option for an #SBATCH line, where only a quote and a backslash are special within quotes."""
    return option if shlex.quote(option) == option else '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
