"""Builds a run's parts and hands them to OLMo-core's Trainer."""

import logging
from pathlib import Path

from olmo_core.distributed.utils import get_rank
from olmo_core.utils import seed_all

from open_rl.config import Config
from open_rl.devices.device import reusing_memory
from open_rl.errors import Stopped
from open_rl.processes.launcher import is_first_rank
from open_rl.run.demonstration_parts import build_supervised
from open_rl.run.opening import open_run
from open_rl.run.startup import starting
from open_rl.run.training_parts import build_rl, build_trainer
from open_rl.stored.effects import Effect
from open_rl.stored.resume import Start
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)


def fit(config: Config, folder_note: Path) -> None:
    """Runs on every learner. The first rank alone holds the batch, scores, and writes the run's files.

    The caller may be another process, so the run's folder is written to `folder_note` once it is chosen.
    """
    is_leader = is_first_rank()
    with starting(config) as (config, halt, run_log, stack):
        # Check all that can be checked without weights, and find where to start.
        plan, scorers, start = open_run(config, stack)
        folder = start.folder
        folder_note.write_bytes(bytes(folder.path))
        if start.is_finished:
            _say_it_is_finished(start)
            return

        # Build the parts.
        run_log.write_to(folder.log if is_leader else folder.log.with_suffix(f".rank{get_rank()}.log"))
        _name_changes(start)
        seed_all(config.run.seed % 2**32)
        build = build_supervised if config.supervised.is_used else build_rl
        train_module, loader = build(plan, start, scorers, halt, stack)
        trainer = build_trainer(plan, start.record, folder, train_module, loader, halt)

        # Resume.
        if start.checkpoint:
            with Activity("Loading the checkpoint", None):
                trainer.load_checkpoint(start.checkpoint)
            if start.has_new_reference and plan.reference_source:
                log.warning("The reference is now %s, and not the checkpoint's.", plan.reference_source.name)
            if start.is_new_stage:
                loader.begin_stage(start.has_new_data)
            log.info("Resuming from %s.", start.checkpoint)
        if is_leader:
            if moved := folder.forget_after(trainer.global_step if start.checkpoint else -1):
                log.warning("What the last attempt left of steps that are now trained again is in %s.", moved)
            start.write()  # Only now, so that a start that was refused leaves a stored run as it was.
        is_sync_off = "weight_sync" in config.run.callbacks and "weight_sync" not in plan.callbacks
        if config.engine.uses_vllm and is_sync_off:
            log.warning("weight_sync is switched off, so the engines keep the weights that they start with.")
            trainer.engine.load_weights(train_module.policy.weights, version=0)

        # Train.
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


def _name_changes(start: Start) -> None:
    for change in start.changes:
        log.log(logging.WARNING if change.effect >= Effect.REPAIR else logging.INFO, "%s.", change)


def _say_it_is_finished(start: Start) -> None:
    if changed := [change.name for change in start.changes if change.name in start.record.identity.settings]:
        log.info("The result does not depend on the changed %s, so nothing is trained.", ", ".join(changed))
    log.info("%s finished at step %d. To go on, raise num_training_steps.", start.folder.path, start.record.finished_at)
