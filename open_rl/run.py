"""Builds a run's parts and hands them to OLMo-core's Trainer."""

import logging
from contextlib import ExitStack
from pathlib import Path

import torch
from olmo_core.train import Duration, LoadStrategy
from olmo_core.utils import seed_all

from open_rl.checkpoints import RunCheckpointer
from open_rl.config import Config
from open_rl.device import default_device
from open_rl.display import Task, reporting
from open_rl.engines import build_engine, check_machine
from open_rl.errors import RunError
from open_rl.halt import Halt
from open_rl.model.export import write_model_files
from open_rl.model.transformer import TreeTransformer
from open_rl.model.weights import load_model
from open_rl.placement import sharing_cores
from open_rl.plan import Plan, make_plan
from open_rl.resume import Start, find_start, write_config
from open_rl.rollout.loader import RolloutLoader
from open_rl.rollout.sampler import Sampler
from open_rl.run_folder import Result, RunFolder, locked
from open_rl.schedulers import build_scheduler
from open_rl.stopwatch import Stopwatch
from open_rl.train_module import GRPOTrainModule
from open_rl.trainer import RLTrainer

log = logging.getLogger(__name__)


def fit(config: Config) -> Result:
    halt, folder = Halt(), RunFolder(config.run.folder)
    checkpoint_dir = folder.checkpoints(config.checkpoint.checkpoint_state_dir)
    with reporting() as run_log, halt.catching_signals(), ExitStack() as stack:
        plan = make_plan(config)
        check_machine(config)
        stack.enter_context(sharing_cores(config, 0))
        stack.enter_context(locked(folder.path, "output_dir"))
        if config.checkpoint.checkpoint_state_dir and checkpoint_dir.resolve() != folder.path.resolve():
            stack.enter_context(locked(checkpoint_dir, "checkpoint_state_dir"))
        start = find_start(plan, folder, checkpoint_dir)
        if start.is_finished:
            log.info(
                "%s finished at step %d. To go on, raise num_training_steps.", folder.path, start.record.finished_at
            )
            return folder.result()

        seed_all(config.run.seed % 2**32)
        model = build_model(plan)
        write_config(plan, folder)
        start.record.write(folder.record)
        run_log.write_to(folder.log)
        write_model_files(plan.source, folder.model_files)

        sampler = build_sampler(plan, model, folder, halt, stack)
        trainer = _build_trainer(plan, start, folder, checkpoint_dir, model, sampler)
        if start.checkpoint:
            with Task("Loading the checkpoint", None):
                trainer.load_checkpoint(start.checkpoint)
            log.info("Resuming from %s.", start.checkpoint)
        folder.forget_after(trainer.global_step if start.checkpoint else -1)
        if config.engine.uses_vllm and "weight_sync" not in plan.callbacks:
            log.warning("weight_sync is switched off, so the engines keep the weights that they start with.")
            sampler.engine.revive()

        halt.has_state_to_save = True
        trainer.fit()
        # A signal that comes while the last files are written is too late to stop anything.
        if halt.cause and (halt.agreed or isinstance(halt.cause, RunError)):
            raise halt.cause
        start.record.finished_at = trainer.global_step
        start.record.write(folder.record)
        return folder.result()


def build_model(plan: Plan) -> TreeTransformer:
    with Task("Loading the model", None):
        return load_model(plan.source, default_device(), getattr(torch, str(plan.config.model.model_dtype)))


def build_sampler(plan: Plan, model: TreeTransformer, folder: RunFolder, halt: Halt, stack: ExitStack) -> Sampler:
    stack.callback(plan.scorer.close)
    engine = build_engine(plan, model, folder, halt, stack)
    return Sampler(engine, plan.source.tokenizer, plan.scorer, halt, plan.config.run.seed)


def _build_trainer(
    plan: Plan, start: Start, folder: RunFolder, checkpoint_dir: Path, model: TreeTransformer, sampler: Sampler
) -> RLTrainer:
    config, stopwatch = plan.config, Stopwatch()
    schedule = config.optimizer.lr_scheduler_type
    train_module = GRPOTrainModule(
        model,
        algorithm=config.algorithm,
        optimizer=config.optimizer,
        scheduler=build_scheduler(schedule, total_steps=plan.steps, warmup_ratio=config.optimizer.warmup_ratio),
        temperature=config.rollout.temperature,
        pack_length=plan.row_tokens,
        halt=sampler.halt,
        stopwatch=stopwatch,
    )
    loader = RolloutLoader(
        plan.prompts, sampler, plan.sampling, config.rollout, config.algorithm, plan.steps, stopwatch, folder.path
    )
    return RLTrainer(
        work_dir=folder.path,
        train_module=train_module,
        data_loader=loader,
        device=model.device,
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
