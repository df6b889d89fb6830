"""TRL's batch and run length in our terms.

TRL counts samples, in micro-batches of `per_device_train_batch_size` on each process, and its step is one update. Our
step is one round of sampling with all of its updates:

    samples in a step    = micro-batch x steps_per_generation     (or generation_batch_size)
    samples in an update = micro-batch x gradient_accumulation_steps
    updates in a step    = num_iterations x the first over the second
"""

import math

from open_rl.config.translation import Translation
from open_rl.errors import InputError
from open_rl.processes.launcher import is_launched, launched_learners

_OF_A_PROCESS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_OF_AN_UPDATE = (*_OF_A_PROCESS, "num_processes")
_OF_A_STEP = ("generation_batch_size", "steps_per_generation")
_LENGTHS = ("num_training_steps", "total_episodes", "num_train_epochs")


def samples_of_our_settings(run: Translation) -> int | None:
    """Returns the samples in a step, if our own settings give both its prompts and their group's size."""
    if {"num_unique_prompts_rollout", "num_samples_per_prompt_rollout"} <= run.values.keys():
        return run.setting("num_unique_prompts_rollout", int, 1) * run.setting("num_samples_per_prompt_rollout", int, 1)
    return None


def updates_per_step(run: Translation) -> int:
    return max(1, run.setting("num_mini_batches", int, 1) * run.setting("num_epochs", int, 1))


def translate_batch(run: Translation, samples_before: int | None) -> int:
    """Sets a step's prompts and mini-batches, and returns how many micro-batches TRL would make of one update."""
    group = max(1, run.setting("num_samples_per_prompt_rollout", int, 8))
    processes = _processes(run)
    accumulated = _count(run, "gradient_accumulation_steps", 1)
    micro_batch = _count(run, "per_device_train_batch_size", 8) * processes
    update = micro_batch * accumulated
    sizing = run.given(*_OF_A_STEP, *_OF_AN_UPDATE)

    if not sizing:
        if run.is_of_a_run and samples_before and run.given("num_generations"):
            _give_prompts(run, samples_before, group, ["num_generations"])  # In TRL, the samples stay as many.
        elif run.given("num_generations") and "num_unique_prompts_rollout" not in run.values:
            _give_prompts(run, update, group, ["num_generations"])
        else:
            run.preset["num_unique_prompts_rollout"] = max(1, update // group)
        return processes

    if run.is_of_a_run and len(run.given(*_OF_A_PROCESS)) < 2:
        raise InputError(
            f"A run's config.yaml holds the batch as num_unique_prompts_rollout and num_mini_batches, so {sizing[0]} "
            "alone cannot change it. Set those, or give both per_device_train_batch_size and "
            "gradient_accumulation_steps."
        )
    if len(run.given(*_OF_A_STEP)) == 2:
        raise InputError("generation_batch_size and steps_per_generation set the same thing. Give one of them.")
    samples = _count(run, "generation_batch_size", micro_batch * _count(run, "steps_per_generation", accumulated))
    if samples % update:
        run.refuse(
            sizing[0],
            f"It makes {samples} samples at a time, which updates of {update} do not divide. "
            "Make steps_per_generation a multiple of gradient_accumulation_steps.",
        )
    if run.given(*_OF_A_STEP):
        run.give("num_mini_batches", max(1, samples // update), *_OF_A_STEP)
    elif run.is_of_a_run:
        samples *= run.setting("num_mini_batches", int, 1)
    # With our own count of prompts beside it, num_processes only says how many learners there are.
    if sizing != ["num_processes"] or "num_unique_prompts_rollout" not in run.values:
        _give_prompts(run, samples, group, sizing)
    return processes * accumulated


def rows_of_a_step(run: Translation) -> tuple[int, list[str]]:
    """For SFT and DPO, returns the rows of one update over all processes, and the flags that have said so."""
    flags = run.given(*_OF_AN_UPDATE)
    if run.is_of_a_run and len(run.given(*_OF_A_PROCESS)) == 1:
        raise InputError(
            f"A run's config.yaml holds the batch as train_batch_size, so {flags[0]} alone cannot change it. Set that, "
            "or give both per_device_train_batch_size and gradient_accumulation_steps."
        )
    if flags == ["num_processes"] and "train_batch_size" in run.values:
        flags = []  # It then only says how many learners there are.
    with_own_rows = max(1, _processes(run) // max(1, run.setting("sequence_parallel_size", int, 1)))
    per_process = _count(run, "per_device_train_batch_size", 8) * _count(run, "gradient_accumulation_steps", 1)
    return with_own_rows * per_process, flags


def _give_prompts(run: Translation, samples: int, group: int, flags: list[str]) -> None:
    if samples % group:
        run.problems.append(
            f"TRL's batch is {samples} samples, which groups of num_generations {group} do not divide. "
            "Change per_device_train_batch_size, gradient_accumulation_steps or num_processes."
        )
    run.give("num_unique_prompts_rollout", max(1, samples // group), *flags)


def _processes(run: Translation) -> int:
    """Returns how many processes TRL's batch is counted over: `num_processes`, or else our learners."""
    if run.given("num_processes"):
        processes = _count(run, "num_processes", 1)
        if not (run.values.get("num_learners_per_node") or is_launched()):
            run.give("num_learners_per_node", [processes], "num_processes")
        return processes
    if run.given("accelerate_config"):
        run.refuse("accelerate_config", "Its number of processes sets the batch's size. Give that as num_processes.")
    learners = sum(run.setting("num_learners_per_node", list[int], []))
    if not learners and is_launched():
        learners = launched_learners()[0]
    return max(1, learners // max(1, run.setting("tensor_parallel_degree", int, 1)))


def _count(run: Translation, flag: str, default: int) -> int:
    count = run.flag(flag, int, default)
    if count < 1:
        raise InputError(f"{flag} must be at least 1, but got {count}.")
    return count


def translate_length(run: Translation) -> None:
    """As in TRL, `max_steps` above 0 wins over `num_train_epochs`."""
    updates = run.flag("max_steps", int, -1)
    if updates > 0:
        steps, rest = divmod(updates, updates_per_step(run))
        if rest:
            steps += 1  # The last one ends early.
        if _replace_length(run, "max_steps", "num_training_steps", steps) and rest:
            run.give("last_step_updates", rest, "max_steps")
    elif flags := run.given("num_train_epochs", *(["max_steps"] if run.is_of_a_run else [])):
        _replace_length(run, flags[0], "num_train_epochs", run.flag("num_train_epochs", float, 3.0))


def _replace_length(run: Translation, flag: str, name: str, length: float) -> bool:
    """Sets the run's length, unless one of our settings for it comes later. Returns whether it did."""
    for other in _LENGTHS:
        if not run.wins_over(other, [flag], length if other == name else None):
            return False
    for other in (*_LENGTHS, "last_step_updates"):
        run.values.pop(other, None)
    run.give(name, length, flag)
    return True


def translate_intervals(run: Translation) -> None:
    """Sets how often the run evaluates and saves. Neither changes what is learned, so they may be rounded."""
    for kind, name in (("eval", "local_eval_every"), ("save", "checkpoint_state_freq")):
        strategy = run.flag(f"{kind}_strategy", str, "steps")
        if strategy == "no":
            run.give(name, 0, f"{kind}_strategy")
        elif strategy != "steps":
            run.notes.append(f"{kind}_strategy {strategy} (see {name})")
        elif run.given(f"{kind}_steps"):
            _translate_interval(run, f"{kind}_steps", name)


def _translate_interval(run: Translation, flag: str, name: str) -> None:
    interval = run.flag(flag, float)
    steps = run.setting("num_training_steps", int)
    if interval >= 1:
        run.give(name, math.ceil(interval / updates_per_step(run)), flag)
    elif steps:  # Below 1, it is a share of the run.
        run.give(name, math.ceil(interval * steps), flag)
    else:
        run.notes.append(f"{flag} {interval:g} (see {name})")
