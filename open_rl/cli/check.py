"""`open-rl check`"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from open_rl.cli.flags import config_from, describe_settings, take_options
from open_rl.config import PARTS, Config
from open_rl.config.notices import tell_of_left_out
from open_rl.engines.vllm.placement import engine_places
from open_rl.errors import InputError, RunError
from open_rl.files.lookup import reference_to
from open_rl.processes.imports import importing_many
from open_rl.secrecy import scrubbed
from open_rl.settings import Settings, Unused, convert, refuse, setting

if TYPE_CHECKING:
    from open_rl.environments.plan import EpisodePlan
    from open_rl.rewards.scorer import Scorer
    from open_rl.run.demonstration_feed import DemonstrationFeed
    from open_rl.run.plan import Plan
    from open_rl.run.task_plan import TaskPlan

log = logging.getLogger(__name__)

_USUAL_NODE = 8


@dataclass
class CheckOptions(Settings):
    """Options of check"""

    settings_only: bool = setting(False, "Check without the model, the data, the network or any secret.")
    gpus: int | None = setting(
        None, "Plan for nodes that have this many GPUs. This machine needs none.", minimum=1, maximum=1024
    )
    gpu_gib: float = setting(79.0, "With --gpus: one GPU's memory. This and the rates default to an H100's.", above=0)
    training_tflops: float | None = setting(
        None, "With --gpus: a learner's TFLOP/s without checkpointing. Unset, it is 400, or 150 with experts.", above=0
    )
    sampling_tb_per_second: float = setting(2.8, "With --gpus: the memory bandwidth of an engine's GPU.", above=0)
    mean_response_length: float | None = setting(
        None, "With --gpus: an answer's mean tokens. Unset, it is half of response_length.", minimum=1
    )
    signal_share: float = setting(0.65, "With --gpus: the share of groups whose rewards differ.", above=0, maximum=1)

    def unused(self) -> Iterator[Unused]:
        if self.settings_only or not self.gpus:
            rates = ["gpu_gib", "training_tflops", "sampling_tb_per_second", "mean_response_length", "signal_share"]
            yield from self.without_effect(rates, "with settings_only" if self.gpus else "without --gpus")


def describe_options() -> str:
    return describe_settings([CheckOptions, *PARTS.values()])


def run(arguments: list[str]) -> None:
    arguments, options = take_options(arguments, CheckOptions)
    refuse(options.unused())
    config = config_from(arguments, os.environ if options.settings_only else None)

    with importing_many():
        from open_rl.cli.check_sizing import sizing_rows
        from open_rl.config.dry_check import check_settings
        from open_rl.run.opening import kept_defaults, with_stored_settings
        from open_rl.run.planning import make_plan
        from open_rl.terminal.display import reporting

    with reporting():
        gpu_rows = _gpus(config, options.gpus) if options.gpus else _gpus_needed(config)
        if options.settings_only:
            check_settings(config)
            tell_of_left_out(config)
            samples = config.has_eval or not config.supervised.is_used
            text = _table(
                {"Settings": "accepted; the model and the data were not read", "Processes": _processes(config, samples)}
            )
        else:
            config = with_stored_settings(config).with_defaults(kept_defaults(config))
            plan = make_plan(config, for_a_cluster=bool(options.gpus))
            with ExitStack() as stack:
                scorers = plan.start_scorers(stack, load_model=False)
                for task in plan.tasks:
                    _prove_tests(task, scorers[task.name])
            text = describe(plan)
            if options.gpus:
                gpu_rows |= sizing_rows(plan, options, options.gpus)
    print(scrubbed("\n".join(filter(None, [text, _table(gpu_rows)]))))


def _prove_tests(task: "TaskPlan", scorer: "Scorer") -> None:
    """Refuses rows with bad tests. A missing sandbox or server only warns, since the run may be for another machine."""
    try:
        scorer.start_code_workers()
    except InputError as error:
        log.warning("The rows' tests are not proved here: %s", error)
    try:
        task.prove_a_sample(scorer)
    except RunError as error:
        log.warning("The rows' tests are not proved here: %s", error)


def describe(plan: "Plan") -> str:
    config = plan.config
    footprint = plan.footprint(plan.source, plan.lora)
    memory = plan.memory()
    by_priority = sorted(plan.callbacks.items(), key=lambda item: -item[1].priority)
    rows = {
        "Model": f"{plan.source.name}: {plan.source.config.model_type}, {footprint.parameters:,} parameters, "
        f"{config.model.model_dtype}",
        **({"LoRA": f"{plan.lora}: {footprint.adapter_parameters:,} parameters"} if plan.lora else {}),
        **(_demonstrations(plan) if config.supervised.is_used else _prompts(plan)),
        "Processes": _processes(config, samples=bool(plan.tasks)),
        "Memory": f"about {sum(memory.values()) / 2**30:.1f} GiB a learner: "
        + ", ".join(f"{name} {size / 2**30:.1f}" for name, size in memory.items()),
        "Callbacks": "by priority: " + ", ".join(f"{name} ({callback.priority})" for name, callback in by_priority),
        "Folder": _folder(config),
    }
    return _table(rows)


def _prompts(plan: "Plan") -> dict[str, str]:
    passes = plan.steps / plan.feed.batches_per_pass
    episodes = round(plan.steps * plan.samples_per_step)
    rows = _mix(plan) if plan.config.run.tasks else _only_task(plan, plan.tasks[0])
    return rows | {"Length": f"{plan.steps} steps = {episodes} episodes, {passes:.2f} passes over the data"}


def _demonstrations(plan: "Plan") -> dict[str, str]:
    feed = cast("DemonstrationFeed", plan.feed)
    settings = plan.config.supervised
    objective = settings.objective
    if settings.has_pairs:
        reference = (plan.reference_source or plan.source).name
        objective = f"{settings.dpo_loss_type}, with beta {settings.margin_scale:g} and the reference {reference}"
    held_out = sum(map(len, feed.held_out.values()))
    return {
        "Objective": f"{objective}, at a rate of {plan.config.optimizer.peak_rate:g}",
        "Data": f"{len(feed.rows)} training rows of up to {feed.rows.longest} tokens; "
        f"{held_out} for the held-out loss, and {len(plan.eval_prompts)} to sample",
        "Batch": f"{feed.batch_size} rows of data, packed {_rows(plan)}",
        "Length": f"{plan.steps} steps, {plan.steps / feed.batches_per_pass:.2f} passes over the data",
    }


def _only_task(plan: "Plan", task: "TaskPlan") -> dict[str, str]:
    rollout = task.settings.rollout
    return {
        "Data": _data(task),
        "Batch": f"{rollout.num_unique_prompts_rollout} prompts x {task.group_size} samples = "
        f"{rollout.samples_per_step} samples of up to {rollout.response_length} tokens, {_rows(plan)}",
        **({"Episodes": _episodes(task.episodes)} if task.episodes else {}),
    }


def _mix(plan: "Plan") -> dict[str, str]:
    prompts = plan.config.rollout.num_unique_prompts_rollout
    rows = {"Batch": f"{prompts} prompts, with {float(plan.samples_per_step):g} samples on average, {_rows(plan)}"}
    for task in plan.tasks:
        share = float(plan.share_of(task))
        passes = plan.steps * prompts * share / max(1, len(task.prompts))
        groups = f"groups of {task.group_size} " if len(task.prompts) else ""
        lines = [
            f"{share:.1%} of the prompts, {passes:.2f} passes over its data",
            _data(task),
            f"{groups}samples of up to {task.sampling.max_tokens} tokens",
            _episodes(task.episodes) if task.episodes else "plain answers",
            f"rewarded by {', '.join(_rewards(task)) or 'nothing of its own'}",
        ]
        rows[f"Task {task.name}"] = f"\n{'':11}".join(lines)
    return rows


def _data(task: "TaskPlan") -> str:
    prompts = task.prompts
    return f"{len(prompts)} training prompts of up to {prompts.longest} tokens; {len(task.eval_prompts)} for eval"


def _rows(plan: "Plan") -> str:
    longer = f", or {plan.longest_row} for the longest" if plan.longest_row > plan.row_tokens else ""
    return f"in rows of {plan.row_tokens} tokens{longer}"


def _rewards(task: "TaskPlan") -> list[str]:
    settings = task.settings.reward
    names = sorted(task.verifiers.used)
    names += [each if isinstance(each, str) else reference_to(each) for each in settings.reward_fn]
    names += [settings.reward_model_path] if settings.reward_model_path else []
    return names + (["its episodes"] if task.episodes and task.episodes.rewards_every_row else [])


def _folder(config: Config) -> str:
    folder = config.run.folder
    may_be_taken = folder.exists() and not config.run.output_dir
    return f"{folder}, or a sibling if that holds another run" if may_be_taken else str(folder)


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:10} {text}" for name, text in rows.items())


def _gpus(config: Config, gpus: int) -> dict[str, str]:
    """Returns what runs on each GPU, by node. It refuses what does not fit."""
    learners = config.learner.learners_by_node
    places = engine_places(config.engine, learners, gpus)
    rows = {}
    idle = 0
    for node, count in enumerate(learners):
        work: list[list[str]] = [[] for _ in range(gpus)]
        for gpu in range(min(count, gpus)):
            work[gpu].append(f"learner {sum(learners[:node]) + gpu}")
        for number, place in enumerate(places):
            if place.node == node:
                for gpu in place.devices:
                    work[gpu].append(f"engine {number}")
        if node == 0:
            for gpu in _reward_model_gpus(config, gpus):
                work[gpu].append("reward model")
        idle += work.count([])
        rows[f"Node {node}"] = ", ".join(f"GPU {gpu}: {' + '.join(names) or 'idle'}" for gpu, names in enumerate(work))
    if idle:
        log.warning(
            "%d of %d GPUs would be idle. Raise num_learners_per_node or vllm_num_engines, or ask for fewer.",
            idle,
            gpus * len(learners),
        )
    return rows


def _reward_model_gpus(config: Config, gpus: int) -> Iterator[int]:
    for task in config.tasks:
        device = task.reward.reward_model_device
        if device.startswith("cuda"):
            gpu = convert("reward_model_device's GPU", device.partition(":")[2] or 0, int)
            if not 0 <= gpu < gpus:
                raise InputError(f"reward_model_device is GPU {gpu}, and a node has {gpus}. Choose one of those.")
            yield gpu


def _gpus_needed(config: Config) -> dict[str, str]:
    engine = config.engine
    count = sum(config.learner.learners_by_node) + engine.vllm_num_engines * engine.vllm_tensor_parallel_size
    if count == 1 or engine.single_gpu_mode:
        return {}
    nodes = len(config.learner.learners_by_node)
    if count > _USUAL_NODE * nodes:
        log.warning("This takes %d GPUs, more than %d nodes of %d have. See num_nodes.", count, nodes, _USUAL_NODE)
    return {"GPUs": f"{count}; --gpus N places them on nodes of N"}


def _episodes(episodes: "EpisodePlan") -> str:
    settings = episodes.settings
    names = [schema["function"]["name"] for schema in episodes.catalogue.all_schemas]
    if settings.environment_kind is not None:
        return "your own kind, played in the trainer's process"
    if settings.has_agent:
        return f"an agent, whose calls are read as {settings.tool_parser_type}"
    if not names:
        return "an environment without tools"
    example = " ".join(episodes.chat.parser.example.split())
    return (
        f"tools {', '.join(names)}, described in {episodes.header_tokens} prompt tokens, "
        f"and called as {settings.tool_parser_type}: {example}"
    )


def _processes(config: Config, samples: bool) -> str:
    learners = config.learner.learners_by_node
    engine = config.engine
    replicas, shards = config.learner.replicas_and_shards
    text = f"{sum(learners)} learners on {len(learners)} nodes" if learners != [1] else "1 learner"
    if sum(learners) > 1:
        text += f" ({replicas} replicas x {shards} shards x {config.learner.tensor_parallel_degree} tensor-parallel)"
    if (stretches := config.learner.sequence_parallel_size) > 1:
        text += f", {stretches} to a row"
    if (degree := config.learner.expert_parallel_degree) > 1:
        text += f", experts divided among {degree}"
    if not samples:
        return f"{text}, and no engine"
    if not engine.uses_vllm:
        return f"{text}, with the embedded engine"
    count = engine.vllm_num_engines or len(engine.vllm_server_urls)
    rollout = config.rollout
    staleness = f", and a slow group at most {rollout.most_steps_stale} stale" if rollout.async_steps else ""
    return f"{text}, {count} vLLM engines, {rollout.async_steps} steps ahead{staleness}"
