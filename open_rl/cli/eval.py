"""`open-rl eval`"""

import json
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from open_rl.cli.flags import config_from, describe_settings, take_path
from open_rl.config import PARTS
from open_rl.errors import InputError
from open_rl.model.settings import LearnerSettings
from open_rl.run_folder import RunFolder, check_writable
from open_rl.support.files import write_jsonl


def describe_options() -> str:
    samples = "  --samples FILE\n      Also write every sample, with its text and reward, as JSON Lines.\n\n"
    return samples + describe_settings(PARTS[name] for name in ("model", "data", "rollout", "engine", "reward", "eval"))


def run(arguments: list[str]) -> None:
    arguments, samples_file = take_path(arguments, "samples")
    config = config_from(arguments)
    config.learner = LearnerSettings(compile_model=False)  # Nothing is trained, so one plain process does it.
    if samples_file:
        check_writable(samples_file.parent, "--samples")
        if samples_file.is_dir():
            raise InputError(f"--samples takes a file's name, but {samples_file} is a folder.")

    from open_rl.callbacks.eval import EvalCallback
    from open_rl.model.export import write_model_files
    from open_rl.model.parallel import Parallelism
    from open_rl.rollout.evaluation import eval_metrics, eval_rows, evaluate
    from open_rl.rollout.sampler import Sampler
    from open_rl.startup.engines import build_engine
    from open_rl.startup.learners import build_model
    from open_rl.startup.machine import check_machine
    from open_rl.startup.plan import make_plan
    from open_rl.support.display import reporting
    from open_rl.support.halt import Halt, Interrupted
    from open_rl.support.out_of_memory import explaining_out_of_memory

    halt = Halt()
    with reporting(), halt.catching_signals(), explaining_out_of_memory(), ExitStack() as stack:
        plan = make_plan(config, for_training=False)
        settings = plan.callbacks.get("eval")
        if not isinstance(settings, EvalCallback):
            raise InputError("The eval callback is switched off or replaced. Remove that override to evaluate.")
        check_machine(config)
        scratch = RunFolder(
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir="." if config.engine.vllm_server_urls else None)))
        )
        write_model_files(plan.source, scratch.model_files)
        scorer = stack.enter_context(closing(plan.start_scorer()))
        engine = build_engine(plan, build_model(plan, Parallelism(config.learner), plan.source), scratch, halt, stack)
        engine.revive()
        sampler = Sampler(engine, plan.source.tokenizer, scorer, halt, config.run.seed)
        try:
            groups = evaluate(sampler, plan.eval_prompts, settings.eval_pass_at_k, settings.sampling(plan.sampling), 0)
        except Interrupted:
            assert halt.cause is not None
            raise halt.cause from None
    if samples_file:
        write_jsonl(samples_file, eval_rows(groups))
    print(json.dumps(eval_metrics(groups), indent=2))
