import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from olmo_core.distributed.utils import broadcast_object

from open_rl.callbacks.base import RunCallback
from open_rl.callbacks.hub import Repository
from open_rl.callbacks.settings import ExportSettings
from open_rl.errors import InputError, RunError, first_line
from open_rl.model.export import check_export_target
from open_rl.stored.folder import check_writable
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)


@dataclass
class HFExportCallback(ExportSettings, RunCallback):
    """Writes Hugging Face folders: every `save_freq` steps, and of the final weights."""

    priority: ClassVar[int] = 20

    @property
    def _step_folder(self) -> Path:
        return self.rl.folder.model_steps / f"step{self.step}"

    def post_attach(self) -> None:
        """Finds now what would make an export fail at the end."""
        if not self.is_leader:
            return
        folder = self.rl.folder
        for path in (folder.model, folder.model_steps):
            check_writable(path, "output_dir")
        check_export_target(folder.model, folder.path, self.rl.source.folder)
        if self.rl.train_module.policy.adapter:
            check_export_target(folder.adapter, folder.path, self.rl.source.folder)
        needed = sum(parameter.numel() * 4 for parameter in self.rl.train_module.model.parameters())
        if (free := shutil.disk_usage(folder.path).free) < needed:
            raise InputError(
                f"An export needs {needed / 2**30:.2f} GiB, and {folder.path} has {free / 2**30:.2f} GiB free. "
                "Make room, or choose another output_dir."
            )
        if self.push_to_hub:
            try:
                self._checked_repository()
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"push_to_hub cannot write to {self.hf_repo_id} ({first_line(error)}). "
                    "Set HF_TOKEN to a token that may, or turn push_to_hub off."
                ) from error

    def _checked_repository(self) -> Repository:
        repository = Repository(self)
        record = self.rl.checkpointer.record
        record.uploaded = repository.check(record.uploaded, self.rl.folder.model)
        return repository

    def pre_train(self) -> None:
        # After a resume, this makes up for an export that a kill cut short.
        if not self.is_due(self.save_freq) or self.rl.position.updates:
            return  # With updates, the weights are past this step's.
        if not broadcast_object(self._step_folder.exists()):
            self.rl.export_model(self._step_folder)

    def post_step(self) -> None:
        if self.is_due(self.save_freq):
            self.rl.export_model(self._step_folder)

    def post_train(self) -> None:
        if self.rl.halt.agreed:
            return
        if self.rl.train_module.policy.adapter:
            self.rl.export_adapter(self.rl.folder.adapter)
        folder = self.rl.folder.model
        self.rl.export_model(folder)
        if self.push_to_hub and self.is_leader:
            try:
                with Activity("Uploading", None):
                    repository = self._checked_repository()  # Days may have passed since the start.
                    repository.upload(folder, f"Step {self.step}")
                    self.rl.checkpointer.record.uploaded = sorted(repository.weights())
                log.info("Uploaded the model to %s.", repository.name)
            except Exception as error:
                # Raising here would keep the checkpointer from its last save.
                problem = f"Uploading to {self.hf_repo_id} failed ({first_line(error)})."
                self.rl.halt.request(RunError(f"{problem} The model is in {folder}; the same command tries again."))
