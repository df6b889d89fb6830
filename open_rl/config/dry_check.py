"""What can be checked with the settings alone: no model, no data, no network and no secret."""

from open_rl.algorithms.own_estimator import load_estimator
from open_rl.algorithms.policy_loss import load_loss
from open_rl.config import Config
from open_rl.config.callbacks import build_callbacks
from open_rl.config.tasks import TaskSettings
from open_rl.data.chat import read_system_prompt
from open_rl.data.mixer import mixers_of
from open_rl.data.templates import find_template, names_a_model
from open_rl.environments.toolbox import check_services
from open_rl.errors import naming
from open_rl.files.lookup import find_object_file
from open_rl.rewards.selection import VerifierChoice


def check_settings(config: Config) -> None:
    config.check_training()
    template = config.data.chat_template_name
    if template and not names_a_model(template):
        find_template(template)
    for task in config.tasks:
        with naming(task.label):
            _check_task(task)
    load_loss(config.algorithm)
    load_estimator(config.algorithm)
    build_callbacks(config)


def _check_task(task: TaskSettings) -> None:
    mixers_of(task.data)
    read_system_prompt(task.data)
    VerifierChoice(task.reward)
    check_services(task.episodes)
    # Importing these could load a model or ask for a key, so only their files are looked for.
    for name in ("reward_fn", "tools", "environment_factory", "agent_fn", "environment_kind"):
        value = task.value(name)
        for reference in value if isinstance(value, list) else [value]:
            if isinstance(reference, str):
                find_object_file(reference.rpartition(":")[0], name)
