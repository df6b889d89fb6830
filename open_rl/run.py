"""Builds a run's parts and hands them to OLMo-core's Trainer."""

import logging
import os
from contextlib import ExitStack, closing
from pathlib import Path

from olmo_core.distributed.utils import broadcast_object, get_local_rank, get_rank
from olmo_core.train import Duration, LoadStrategy
from olmo_core.utils import seed_all

from open_rl.checkpoints import RunCheckpointer
from open_rl.config import Config
from open_rl.errors import Stopped
from open_rl.model.export import write_model_files
from open_rl.rollout.loader import RolloutLoader
from open_rl.rollout.sampler import Sampler
from open_rl.run_folder import Result, RunFolder, locked
from open_rl.startup.distributed import count_learners, join_learners
from open_rl.startup.engines import build_engine
from open_rl.startup.learners import build_train_module
from open_rl.startup.machine import check_machine
from open_rl.startup.placement import learner_cores
from open_rl.startup.plan import Plan, make_plan
from open_rl.startup.remote_engines import hosting_engines
from open_rl.startup.resume import Start, find_start, refuse_missing_mount, write_config
from open_rl.support.device import limiting_threads, reusing_memory
from open_rl.support.display import Task, reporting
from open_rl.support.halt import Halt
from open_rl.support.out_of_memory import explaining_out_of_memory
from open_rl.support.output import outlasting_the_terminal
from open_rl.support.ranks import is_first_rank
from open_rl.train_module import GRPOTrainModule
from open_rl.trainer import RLTrainer

log = logging.getLogger(__name__)


def fit(config: Config) -> Result:
    """Runs on every learner. They all see every batch, and rank 0 alone writes the run's files."""
    halt, folder = Halt(), RunFolder(config.run.folder)
    checkpoint_dir = folder.checkpoints(config.checkpoint.checkpoint_state_dir)
    is_leader = is_first_rank()
    with (
        outlasting_the_terminal(),
        reporting(show=is_leader) as run_log,
        halt.catching_signals(),
        explaining_out_of_memory(),
        ExitStack() as stack,
    ):
        count_learners(config)
        check_machine(config)
        node = join_learners()
        stack.enter_context(limiting_threads(learner_cores(config, node)))
        plan = make_plan(config)
        # With vLLM, rank 0 alone samples and scores.
        scorer = stack.enter_context(closing(plan.start_scorer(load_model=is_leader or not config.engine.uses_vllm)))
        start = broadcast_object(_claim_folders(plan, folder, checkpoint_dir, stack) if is_leader else None)
        assert start is not None
        if start.is_finished:
            log.info(
                "%s finished at step %d. To go on, raise num_training_steps.", folder.path, start.record.finished_at
            )
            return folder.result()

        run_log.write_to(folder.log if is_leader else folder.log.with_suffix(f".rank{get_rank()}.log"))
        seed_all(config.run.seed % 2**32)
        train_module = build_train_module(plan, halt)
        if is_leader:
            write_config(plan, folder)
            start.record.write(folder.record)
            write_model_files(plan.source, folder.model_files)

        if node > 0 and get_local_rank() == 0:
            stack.enter_context(
                hosting_engines(config, node, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            )
        engine = build_engine(plan, train_module.model, folder, halt, stack)
        sampler = Sampler(engine, plan.source.tokenizer, scorer, halt, config.run.seed)
        trainer = _build_trainer(plan, start, folder, checkpoint_dir, train_module, sampler)
        if start.checkpoint:
            with Task("Loading the checkpoint", None):
                trainer.load_checkpoint(start.checkpoint)
            log.info("Resuming from %s.", start.checkpoint)
        if is_leader and (moved := folder.forget_after(trainer.global_step if start.checkpoint else -1)):
            log.warning("What the last attempt left of steps that are now trained again is in %s.", moved)
        if config.engine.uses_vllm and "weight_sync" not in plan.callbacks:
            log.warning("weight_sync is switched off, so the engines keep the weights that they start with.")
            sampler.engine.revive()

        halt.has_state_to_save = True
        with reusing_memory(), trainer.saving_on_failure():
            trainer.fit()
        was_cut_short = halt.agreed
        # A signal that comes while the last files are written is too late to stop anything.
        if halt.agree() and halt.cause and (was_cut_short or not isinstance(halt.cause, Stopped)):
            raise halt.cause
        if is_leader:
            start.record.finished_at = trainer.global_step
            start.record.write(folder.record)
        return folder.result()


def _claim_folders(plan: Plan, folder: RunFolder, checkpoint_dir: Path, stack: ExitStack) -> Start:
    stack.enter_context(locked(folder.path, "output_dir"))
    if plan.config.checkpoint.checkpoint_state_dir and checkpoint_dir.resolve() != folder.path.resolve():
        refuse_missing_mount(folder, checkpoint_dir)
        stack.enter_context(locked(checkpoint_dir, "checkpoint_state_dir"))
    with Task("Finding the weights and checkpoints", None):
        return find_start(plan, folder, checkpoint_dir)


def _build_trainer(
    plan: Plan, start: Start, folder: RunFolder, checkpoint_dir: Path, train_module: GRPOTrainModule, sampler: Sampler
) -> RLTrainer:
    config, stopwatch = plan.config, train_module.stopwatch
    loader = RolloutLoader(
        plan.prompts,
        sampler,
        plan.sampling,
        config.rollout,
        config.algorithm,
        plan.steps,
        stopwatch,
        folder.path,
        train_module.dp_process_group,
    )
    return RLTrainer(
        work_dir=folder.path,
        train_module=train_module,
        data_loader=loader,
        device=train_module.model.device,
        save_folder=str(checkpoint_dir if "checkpointer" in plan.callbacks else folder.path),
        checkpointer=RunCheckpointer(work_dir=folder.path, record=start.record),
        callbacks=dict(plan.callbacks),
        max_duration=Duration.steps(plan.steps),
        load_strategy=LoadStrategy.never,
        plan=plan,
        folder=folder,
        halt=sampler.halt,
        stopwatch=stopwatch,
    )
