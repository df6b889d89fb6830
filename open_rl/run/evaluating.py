"""Evaluates a model without training it."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from open_rl.callbacks.eval import EvalCallback
from open_rl.config import Config
from open_rl.errors import InputError
from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model.fingerprint import check_stored_model
from open_rl.model.weights import hf_weights
from open_rl.processes.halt import Interrupted
from open_rl.run.engines import build_engine
from open_rl.run.plan import Plan
from open_rl.run.planning import make_plan
from open_rl.run.sampling_parts import build_sampler, build_tasks
from open_rl.run.startup import starting
from open_rl.run.training_parts import build_policy
from open_rl.stored.folder import RunFolder
from open_rl.tasks.evaluation import eval_metrics, evaluate
from open_rl.types import Group


def evaluate_model(
    config: Config, after_planning: Callable[[Plan], None] | None = None
) -> tuple[list[Group], dict[str, float]]:
    """Returns the scored groups, and their metrics. `after_planning` is called before any weights are loaded."""
    # Nothing is trained, so one plain process does it.
    config = dataclasses.replace(config, learner=LearnerSettings(compile_model=False))
    with starting(config, alone=True) as (config, halt, _, stack):
        plan = make_plan(config, for_training=False)
        settings = plan.callbacks.get("eval")
        if not isinstance(settings, EvalCallback):
            raise InputError("The eval callback is switched off or replaced. Remove that override to evaluate.")
        if after_planning:
            after_planning(plan)
        check_stored_model(plan.source)
        # A server that runs already may read an adapter from here, and may not see this machine's /tmp.
        parent = "." if config.engine.vllm_server_urls else None
        scratch = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))))
        plan.write_model_files(scratch.model_files)
        scorers = plan.start_scorers(stack)
        model, adapter = build_policy(plan, Parallelism(config.learner))
        engine = build_engine(plan, model, adapter, scratch, halt, stack)
        engine.load_weights(functools.partial(hf_weights, model), version=0)
        sampler = build_sampler(plan, engine, scorers, halt, stack)
        try:
            groups = evaluate(sampler, build_tasks(plan), settings.eval_pass_at_k, settings.sampling, step=0)
        except Interrupted:
            assert halt.cause is not None
            raise halt.cause from None
        return groups, eval_metrics(groups, len(plan.eval_prompts))
