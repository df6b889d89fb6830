"""`open-rl serve`"""

import os
from importlib.util import find_spec

from open_rl import cluster
from open_rl.cli.flags import config_from, describe_settings, take_options
from open_rl.config import PARTS, load_config
from open_rl.errors import InputError
from open_rl.processes.network import is_loopback
from open_rl.server.settings import KEY_VARIABLE, ServerOptions
from open_rl.settings import declared

_PARTS = [PARTS[name] for name in ("model", "engine", "learner")]
# Each shape of adapter would be compiled anew, and there is no run whose log-probs a guard could compare.
_LEFT_OUT = {"compile_model", "activation_memory_budget", "max_logprob_gap"}
_OF_THE_PARTS = {field.name for part in _PARTS for field in declared(part)}
_ACCEPTED = (_OF_THE_PARTS - _LEFT_OUT) | {"output_dir", "teacher_name_or_path"}
_KEY_IN_THE_DOCS = "tml-local"


def describe_options() -> str:
    folder = "  --output_dir\n      Where clients' checkpoints are kept. Required.\n"
    teacher = "  --teacher_name_or_path\n      A second model, which clients can only sample.\n\n"
    return describe_settings([ServerOptions]) + folder + teacher + describe_settings(_PARTS, _LEFT_OUT)


def run(arguments: list[str]) -> None:
    arguments, options = take_options(arguments, ServerOptions)
    config = config_from(arguments)
    config.model.require_name()
    if not config.run.output_dir:
        raise InputError("The server needs a folder for its clients' checkpoints. Set output_dir.")
    defaults = load_config().values()
    for name, value in config.values().items():
        if name not in _ACCEPTED and value != defaults[name]:
            raise InputError(f"{name} has no effect on the server, whose clients own the loop. Remove it.")
    if not config.algorithm.teacher_name_or_path:
        options.refuse_unused(["served_teacher_name"], "without teacher_name_or_path")
    _check_access(options.host, os.environ.get(KEY_VARIABLE))
    if not all(map(find_spec, ("fastapi", "uvicorn", "tinker"))):
        raise InputError("The server needs FastAPI, uvicorn and the Tinker SDK. Install open-rl's server extra.")
    cluster.on_learners("open_rl.server.start:serve", config, options)


def _check_access(host: str, key: str | None) -> None:
    if (not key or key == _KEY_IN_THE_DOCS) and not is_loopback(host):
        raise InputError(
            f"Anyone who can reach {host or 'this machine'} could use the server. Set {KEY_VARIABLE} to a secret."
        )
    if key and not key.startswith("tml-"):
        raise InputError(f"{KEY_VARIABLE} must begin with tml-, since the SDK sends no other key.")
