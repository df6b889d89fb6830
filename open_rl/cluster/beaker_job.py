"""A command as a Beaker experiment: checked, written as a spec, and submitted."""

import os
import re
import sys
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from open_rl.cluster import job_files
from open_rl.cluster.job import Job, by_name, check_entries, is_within, written_folders
from open_rl.config import Config
from open_rl.config.file import read_config_file
from open_rl.config.variables import with_those_of_tasks
from open_rl.errors import InputError, RunError, first_line
from open_rl.secrecy import secrets_in, secrets_in_yaml
from open_rl.settings import setting

RESULT_PATH = "/output"
"""Beaker keeps what a job leaves here, as its result."""
# Ai2's shared download cache and its clusters with InfiniBand, as open-instruct's mason.py has them.
_CACHE_BUCKET = "oe-adapt-default"
_CACHES = {"HF_HOME": "allennlp/.cache/huggingface", "HF_HUB_CACHE": "allennlp/.cache/hub"}
_INFINIBAND_CLUSTERS = ("ai2/jupiter", "ai2/ceres", "ai2/titan", "ai2/holmes")
_INFINIBAND = {"NCCL_SOCKET_IFNAME": "ib", "NCCL_IB_HCA": "^=mlx5_bond_0"}


@dataclass
class BeakerJob(Job):
    """With Beaker"""

    image: str | None = setting(None, "A Beaker image, or docker://NAME. Unset, it is $BEAKER_IMAGE.")
    cluster: list[str] = setting([], "Clusters that the job may run on.")
    workspace: str | None = setting(None, "The Beaker workspace. Unset, it is your default one.")
    budget: str | None = setting(None, "The budget to charge. Unset, it is the workspace's.")
    priority: str = setting("normal", "The job's priority.", choices=("low", "normal", "high", "urgent", "immediate"))
    min_runtime: str | None = setting(None, "How long the job is safe from preemption, such as 8h. Unset, it is 0.")
    weka: list[str] = setting([], "What to mount: BUCKET (at /weka/BUCKET), BUCKET:/PATH or BUCKET/FOLDER:/PATH.")
    in_image: list[str] = setting([], "Files and folders that the image has, so that they are not sent or refused.")
    optional_secret: list[str] = setting(
        [], "Like --secret, but prefers the secret USER_SECRET_NAME, and is skipped if neither exists."
    )
    max_retries: int = setting(0, "How often Beaker starts a job again that has failed.", minimum=0)

    @property
    def mounts(self) -> dict[str, str]:
        """Buckets, or folders in them, by path."""
        parts = (mount.partition(":") for mount in self.weka)
        return {os.path.normpath(path or f"/weka/{bucket}"): bucket for bucket, _, path in parts}

    @property
    def secret_variables(self) -> set[str]:
        return {*by_name(self.secret), *by_name(self.optional_secret)}

    @property
    def _visible(self) -> list[str]:
        """The paths that the job has anyway."""
        return [*self.mounts, *map(os.path.normpath, self.in_image)]

    def is_only_in_the_job(self, file: str) -> bool:
        return is_within(file, self._visible) and not os.path.exists(file)

    def how_to_give_a_secret(self, name: str) -> str:
        return f"--secret {name}=SECRET_NAME"

    def check(self) -> None:
        self.image = self.image or os.environ.get("BEAKER_IMAGE")
        if not self.image:
            raise InputError("The job needs an image. Give --image, or set BEAKER_IMAGE; the Dockerfile builds one.")
        if not all(path.startswith("/") and bucket for path, bucket in self.mounts.items()):
            raise InputError(
                f"--weka takes BUCKET, BUCKET:/PATH or BUCKET/FOLDER:/PATH, but got {' '.join(self.weka)}."
            )
        check_entries("optional_secret", self.optional_secret)
        if not self.preemptible:
            self.refuse_unused(["min_runtime"], "on a job that is not preemptible")
        super().check()

    def prepare(self, config: Config, config_files: list[str]) -> list[str]:
        """Checks the run, and puts the files that it needs into the job's spec."""
        for name in config_files:
            if not is_within(name, self._visible) and Path(name).expanduser().is_file():
                self._refuse_secrets_in_file(name)
        checkable = job_files.without_unseen_callbacks(config, self._visible)
        self.fit_to_run(checkable)
        added = self._move_folders(config)
        self.check_saving(checkable)
        if files := job_files.files_to_send(config, config_files, self._visible):
            self.env = [*self.env, f"{job_files.VARIABLE}={job_files.pack(files)}"]
            print(f"These travel in the spec, which the workspace can read: {', '.join(files)}.", file=sys.stderr)
        return added

    def describe(self, command: list[str]) -> str:
        return yaml.safe_dump(build_spec(self, command).to_json(), sort_keys=False)

    def submit(self, command: list[str]) -> str:
        return _submit(self, build_spec(self, command))

    def _refuse_secrets_in_file(self, name: str) -> None:
        for key, value in with_those_of_tasks(read_config_file(name).values):
            self.refuse_secrets(key, secrets_in({key: value} if key.startswith("callbacks.") else value))
        comments = re.findall(r"(?:^|\s)#.*", Path(name).expanduser().read_text(errors="replace"), re.MULTILINE)
        self.refuse_secrets(f"A comment in {name}", secrets_in_yaml("\n".join(comments)))

    def _move_folders(self, config: Config) -> list[str]:
        """Returns the flags that give a new place to each folder that would end with the job's container."""
        in_result = {"output_dir": "", "checkpoint_state_dir": "/checkpoints", "rollouts_save_path": "/rollouts"}
        is_shared = self.num_nodes != 1
        may_be_lost = self.preemptible and not config.checkpoint.remote_checkpoint_dir
        flags = []
        for name, folder in written_folders(config).items():
            if is_within(folder, self.mounts):
                continue
            if may_be_lost or is_shared:
                loss = "a preemption would lose it" if may_be_lost else "the nodes could not share it"
                raise InputError(f"{name} is {folder}, which is on no mount, so {loss}. Put it under a --weka mount.")
            if not is_within(folder, [RESULT_PATH]):
                moved = RESULT_PATH + in_result[name]
                print(f"Warning: {name} is on no mount, so it becomes {moved}, which Beaker keeps.", file=sys.stderr)
                flags += [f"--{name}", moved]
        return flags


def build_spec(job: BeakerJob, command: list[str]) -> Any:
    try:
        import beaker
    except ImportError:
        raise InputError("launch needs beaker-py. Install open-rl's beaker extra.") from None
    values = {"WANDB_RUN_ID": uuid.uuid4().hex[:16], **_site_variables(job), **job.variables}
    secrets = {name: secret for name, secret in by_name(job.optional_secret).items() if name not in values}
    secrets |= by_name(job.secret)
    image = str(job.image)
    nodes = job.num_nodes or 1
    of_replicas: dict[str, Any] = {}
    if nodes > 1:
        of_replicas = {
            "leader_selection": True,
            "propagate_failure": True,
            "propagate_preemption": True,
            "synchronized_start_timeout": "30m",
        }
    try:
        # Only the deprecated field can say "never".
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            preemption: dict[str, Any] = {"preemptible": False}
            if job.preemptible:
                preemption = {"min_runtime": job.min_runtime or 0, "auto_resume": True}
            context = beaker.BeakerTaskContext(priority=beaker.BeakerJobPriority[job.priority], **preemption)
    except ValueError:
        raise InputError(f"--min_runtime takes a time such as 30m or 8h, but got {job.min_runtime}.") from None
    mounts = []
    for path, source in job.mounts.items():
        bucket, _, folder = source.partition("/")
        mounts.append(beaker.BeakerDataMount.new(path, folder or None, weka=bucket))
    task = beaker.BeakerTaskSpec(
        name="main",
        image=beaker.BeakerImageSource(docker=image.removeprefix("docker://"))
        if image.startswith("docker://")
        else beaker.BeakerImageSource(beaker=image),
        command=command,  # No shell comes between, so every argument arrives as it is.
        context=context,
        constraints=beaker.BeakerConstraints(cluster=job.cluster) if job.cluster else None,
        resources=beaker.BeakerTaskResources(gpu_count=job.gpus, shared_memory="10GiB"),
        result=beaker.BeakerResultSpec(path=RESULT_PATH),
        datasets=mounts,
        env_vars=[beaker.BeakerEnvVar(name, value=value) for name, value in values.items() if name not in secrets]
        + [beaker.BeakerEnvVar(name, secret=secret) for name, secret in secrets.items()],
        host_networking=True,
        replicas=nodes,
        **of_replicas,
    )
    retry = beaker.BeakerRetrySpec(allowed_task_retries=job.max_retries) if job.max_retries else None
    return beaker.BeakerExperimentSpec(description=job.name, tasks=[task], budget=job.budget, retry=retry)


def _site_variables(job: BeakerJob) -> dict[str, str]:
    """Returns the variables for Ai2's shared cache and InfiniBand, if the job has those."""
    variables = {}
    if root := next((path for path, source in job.mounts.items() if source == _CACHE_BUCKET), None):
        variables = {name: f"{root}/{folder}" for name, folder in _CACHES.items()}
    if (job.num_nodes or 1) > 1 and job.cluster and all(name.startswith(_INFINIBAND_CLUSTERS) for name in job.cluster):
        variables |= _INFINIBAND
    return variables


def _find_secrets(job: BeakerJob, task: Any, client: Any) -> None:
    """Looks up the task's secrets in the workspace, drops missing optional ones, and refuses missing required ones.

    Beaker would take a job that names a missing secret, and fail it after the queue.
    """
    import grpc
    from beaker.exceptions import BeakerPermissionsError, BeakerServerError

    required = by_name(job.secret)
    try:
        stored = {secret.name.lower(): secret.name for secret in client.secret.list()}
        user = client.user_name if job.optional_secret else None
    except (BeakerPermissionsError, BeakerServerError, grpc.RpcError) as error:
        print(f"Warning: the secrets could not be checked ({first_line(error)}).", file=sys.stderr)
        for variable in [each for each in task.env_vars if each.secret and each.name not in required]:
            print(f"{variable.name} is not set. If its secret exists, give it with --secret.", file=sys.stderr)
            task.env_vars.remove(variable)
        return
    for variable in [each for each in task.env_vars if each.secret]:
        names = [variable.secret] if variable.name in required else [f"{user}_{variable.secret}", variable.secret]
        if found := [stored[name.lower()] for name in names if name.lower() in stored]:
            variable.secret = found[0]
        elif variable.name in required:
            raise InputError(f"The workspace has no secret {variable.secret}. Add it with `beaker secret write`.")
        else:
            print(f"The workspace has no secret {' or '.join(names)}, so {variable.name} is not set.", file=sys.stderr)
            task.env_vars.remove(variable)


def _submit(job: BeakerJob, spec: Any) -> str:
    """Returns the experiment's URL."""
    from beaker import Beaker
    from beaker.exceptions import BeakerConfigurationError, BeakerWorkspaceNotFound, BeakerWorkspaceNotSet

    # Beaker wants names to be unique, and the same run may be submitted again.
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '-', job.name or 'open_rl').lstrip('-')[:100]}-{uuid.uuid4().hex[:6]}"
    overrides: dict[str, Any] = {"default_workspace": job.workspace} if job.workspace else {}
    try:
        with Beaker.from_env(check_for_upgrades=False, **overrides) as client:
            if job.secret or job.optional_secret:
                _find_secrets(job, spec.tasks[0], client)
            return client.workload.url(client.experiment.create(spec=spec, name=name))
    except InputError:
        raise
    except BeakerConfigurationError as error:
        raise InputError(f"There is no Beaker account ({error}). Set BEAKER_TOKEN, or use --dry_run.") from None
    except (BeakerWorkspaceNotFound, BeakerWorkspaceNotSet) as error:
        raise InputError(f"Beaker found no workspace ({error}). Give --workspace ORG/NAME.") from None
    except Exception as error:
        raise RunError(f"Beaker did not take the job: {first_line(error)}") from error
