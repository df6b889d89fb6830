"""What is checked or said once the rows are known, and of settings that do less than they seem to."""

import logging
from collections import Counter
from typing import TYPE_CHECKING

from open_rl.config import Config
from open_rl.data.guesses import IGNORED_COLUMNS, VERL_GSM8K, refuse_guesses, refuse_media
from open_rl.data.settings import DataSettings
from open_rl.environments.settings import OPENENV

if TYPE_CHECKING:
    from open_rl.data.examples import Examples

log = logging.getLogger(__name__)


def check_rows(data: DataSettings, parts: "list[Examples]", are_played: bool) -> Counter[str]:
    """Refuses rows that cannot be read for sure. Returns how many rows have each trait."""
    total: Counter[str] = Counter()
    for part in parts:
        traits = part.count_traits()
        refuse_guesses(traits, part.name)
        refuse_media(traits, part.name, data, are_played)
        total += traits
    if total["mbpp"]:
        log.info("%d rows are MBPP's. Each prompt gets the row's first test, which names the function.", total["mbpp"])
    if count := total[IGNORED_COLUMNS]:
        log.info("template_columns is ignore, as in TRL: the model gets no tools or variables from %d rows.", count)
    return total


def with_verls_verifier(config: Config, task: str, traits: Counter[str]) -> Config:
    """verl's GSM8K rows ask for the answer after ####, and verl takes no other."""
    reward = config.task(task).reward
    if traits[VERL_GSM8K] and reward.gsm8k_needs_marker is None and reward.uses_verifiers:
        return config.with_task_values(task, gsm8k_needs_marker=True)
    return config


def tell_of_left_out(config: Config) -> None:
    if config.left_out:
        log.warning("These have no effect on this run, and are left out: %s.", ", ".join(config.left_out))
    if any(task.episodes.library == OPENENV and task.episodes.environment_python for task in config.tasks):
        log.warning("environment_python is not needed for %sURL: the server runs under its own Python.", OPENENV)
    rewards = [task.reward for task in config.tasks]
    if any(own.reward_workers == 0 and own.changed("reward_timeout") and not own.reward_model_path for own in rewards):
        log.warning("reward_timeout has no effect with reward_workers 0, since a thread cannot be interrupted.")


def warn_of_no_overtaking(config: Config) -> None:
    rollout = config.rollout
    if (rollout.max_off_policy_steps or 0) > rollout.async_steps and not rollout.inflight_updates:
        log.warning(
            "Without inflight_updates, each weight sync waits for every running request, so max_off_policy_steps "
            "helps only with slow rewards and tools. Turn inflight_updates on to overtake long answers too."
        )
