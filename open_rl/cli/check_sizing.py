"""The lines of `open-rl check --gpus` that propose a split of learners and engines, and checkpointing."""

from typing import TYPE_CHECKING

from open_rl.engines.vllm.splits import Split
from open_rl.errors import InputError
from open_rl.model.families import has_experts
from open_rl.run.plan import Plan
from open_rl.run.sizing import STEPS_AHEAD, Assumptions, Estimate, Sizing, learners_have_room

if TYPE_CHECKING:
    from open_rl.cli.check import CheckOptions

_OF_A_SPLIT = ("training_tflops", "sampling_tb_per_second", "mean_response_length", "signal_share")
_WORTH_A_CHANGE = 0.95  # Of the step's time. The estimate cannot tell smaller gains.


def sizing_rows(plan: Plan, options: "CheckOptions", gpus: int) -> dict[str, str]:
    config = plan.config
    gpu_bytes = options.gpu_gib * 2**30
    if config.supervised.is_used:  # There is no split to propose.
        options.refuse_unused(_OF_A_SPLIT, f"with objective {config.supervised.objective}")
        return {"Recompute": _checkpointing(plan, gpu_bytes)}
    assumed = _assumptions(plan, options)
    sizing = Sizing(plan, assumed)
    rows = {
        "Assumed": f"GPUs of {options.gpu_gib:g} GiB that train at {assumed.flop_per_second / 1e12:g} TFLOP/s and "
        f"read {options.sampling_tb_per_second:g} TB/s; answers of {assumed.mean_length:.0f} tokens; "
        f"{assumed.signal_share:.0%} of groups with differing rewards",
        "Recompute": _checkpointing(plan, gpu_bytes),
    }
    engine = config.engine
    if engine.vllm_server_urls or engine.single_gpu_mode or gpus * len(config.learner.learners_by_node) == 1:
        return rows

    own = Split(tuple(config.learner.learners_by_node), engine.vllm_num_engines, engine.vllm_tensor_parallel_size)
    recomputes = config.learner.gradient_checkpointing or config.learner.activation_memory_budget < 1
    now = sizing.estimate(own, recomputes) if own.engines and config.rollout.async_steps else None
    best = sizing.best(gpus)
    if now:
        rows["Step"] = _times(now)
    if best is None:
        rows["Proposed"] = "no split has room on so few GPUs. Add nodes, lower pack_length, or try use_peft."
    elif now and learners_have_room(plan, gpu_bytes, recomputes) and best.seconds > _WORTH_A_CHANGE * now.seconds:
        rows["Proposed"] = "keep this split"
    else:
        rows["Proposed"] = f"{_flags(plan, best)}\n{'':11}{_times(best)}"
    return rows


def _assumptions(plan: Plan, options: "CheckOptions") -> Assumptions:
    longest = float(plan.most_tokens_per_step / plan.samples_per_step)
    if (options.mean_response_length or 0) > longest:
        raise InputError(f"--mean_response_length is above the {longest:.0f} tokens that an answer may have. Lower it.")
    tflops = options.training_tflops or (150 if has_experts(plan.source.config) else 400)
    return Assumptions(
        gpu_bytes=options.gpu_gib * 2**30,
        flop_per_second=tflops * 1e12,
        bytes_per_second=options.sampling_tb_per_second * 1e12,
        mean_length=options.mean_response_length or longest / 2,
        signal_share=options.signal_share,
    )


def _checkpointing(plan: Plan, gpu_bytes: float) -> str:
    if learners_have_room(plan, gpu_bytes, checkpoints=False):
        return "these learners have room without gradient_checkpointing"
    if learners_have_room(plan, gpu_bytes, checkpoints=True):
        return "these learners need gradient_checkpointing"
    return "these learners lack room even with gradient_checkpointing"


def _times(estimate: Estimate) -> str:
    return (
        f"about {estimate.seconds:.3g} s a step, without the weight sync: "
        f"training {estimate.training_seconds:.3g}, sampling {estimate.sampling_seconds:.3g}"
    )


def _flags(plan: Plan, best: Estimate) -> str:
    """Returns what to add to the command."""
    config = plan.config
    learner = config.learner
    flags = [best.split.flags]
    if best.split.engine_width != config.engine.vllm_tensor_parallel_size:
        flags.append(f"--vllm_tensor_parallel_size {best.split.engine_width}")
    if len(learner.learners_by_node) > 1 and not learner.num_nodes:
        flags.append(f"--num_nodes {len(learner.learners_by_node)}")
    if learner.fsdp_shard_degree or learner.fsdp_num_replicas:
        shards = best.split.learners // learner.tensor_parallel_degree
        flags.append(f"--fsdp_shard_degree {shards} --fsdp_num_replicas 1")
    flags.append(f"--gradient_checkpointing {str(best.checkpoints).lower()}")
    if learner.activation_memory_budget < 1:
        flags.append("--activation_memory_budget 1")
    if not config.rollout.async_steps:
        flags.append(f"--async_steps {STEPS_AHEAD}")
    return " ".join(flags)
