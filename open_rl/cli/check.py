"""`open-rl check`"""

from typing import TYPE_CHECKING

from open_rl.cli.flags import config_from, describe_settings
from open_rl.config import Config

if TYPE_CHECKING:
    from open_rl.environments.plan import EpisodePlan
    from open_rl.plan import Plan

describe_options = describe_settings


def run(arguments: list[str]) -> None:
    config = config_from(arguments)

    from open_rl.plan import make_plan
    from open_rl.terminal.display import reporting

    with reporting():
        plan = make_plan(config)
        plan.start_scorer(load_model=False).close()
    print(describe(plan))


def describe(plan: "Plan") -> str:
    from open_rl.learner.memory import STATE, estimate_memory

    config = plan.config
    rollout = plan.config.rollout
    passes = plan.steps * rollout.num_unique_prompts_rollout / len(plan.prompts)
    parameters, memory = estimate_memory(plan.source.config, plan.row_tokens, config.learner)
    tokens_at_once = (
        rollout.num_unique_prompts_rollout * plan.prompts.longest + rollout.samples_per_step * rollout.response_length
    )
    for name, source in {"reference": plan.reference_source, "teacher": plan.teacher_source}.items():
        if source:  # Of the state, a frozen model has the weights alone.
            memory[name] = estimate_memory(source.config, 0, config.learner)[1][STATE] / 4
    if plan.critic_source:
        memory["critic"] = estimate_memory(plan.critic_source.config, 0, config.learner)[1][STATE]
    if not config.engine.uses_vllm:
        memory["KV cache"] = min(plan.kv_cache_tokens or tokens_at_once, tokens_at_once) * plan.kv_bytes_per_token
    by_priority = sorted(plan.callbacks.items(), key=lambda item: -item[1].priority)
    rows = {
        "Model": f"{plan.source.name}: {plan.source.config.model_type}, {parameters:,} parameters, "
        f"{config.model.model_dtype}",
        "Data": f"{len(plan.prompts)} training prompts of up to {plan.prompts.longest} tokens; "
        f"{len(plan.eval_prompts)} for eval",
        "Batch": f"{rollout.num_unique_prompts_rollout} prompts x {rollout.num_samples_per_prompt_rollout} samples = "
        f"{rollout.samples_per_step} samples of up to {rollout.response_length} tokens, in rows of {plan.row_tokens}",
        **({"Episodes": _episodes(plan.episodes)} if plan.episodes else {}),
        "Length": f"{plan.steps} steps = {plan.steps * rollout.samples_per_step} episodes, "
        f"{passes:.2f} passes over the data",
        "Processes": _processes(config),
        "Memory": f"about {sum(memory.values()) / 2**30:.1f} GiB a learner: "
        + ", ".join(f"{name} {size / 2**30:.1f}" for name, size in memory.items()),
        "Callbacks": ", ".join(f"{name} ({callback.priority})" for name, callback in by_priority),
        "Folder": str(config.run.folder),
    }
    return "\n".join(f"{name:11}{text}" for name, text in rows.items())


def _episodes(episodes: "EpisodePlan") -> str:
    settings = episodes.settings
    names = [schema["function"]["name"] for schema in episodes.catalogue.all_schemas]
    if settings.agent_fn:
        return f"an agent, whose calls are read as {settings.tool_parser_type}"
    if not names:
        return "an environment without tools"
    return f"tools {', '.join(names)}, called as {settings.tool_parser_type}, in {episodes.header_tokens} prompt tokens"


def _processes(config: Config) -> str:
    learners = config.learner.learners_by_node
    engine = config.engine
    replicas, shards = config.learner.replicas_and_shards
    text = f"{sum(learners)} learners on {len(learners)} nodes" if learners != [1] else "1 learner"
    if sum(learners) > 1:
        text += f" ({replicas} replicas x {shards} shards x {config.learner.tensor_parallel_degree} tensor-parallel)"
    if not engine.uses_vllm:
        return f"{text}, with the embedded engine"
    count = engine.vllm_num_engines or len(engine.vllm_server_urls)
    return f"{text}, {count} vLLM engines, {config.rollout.async_steps} steps ahead"
