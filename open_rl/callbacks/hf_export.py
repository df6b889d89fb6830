import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from huggingface_hub import HfApi
from olmo_core.distributed.utils import broadcast_object

from open_rl.callbacks.base import RunCallback
from open_rl.callbacks.settings import ExportSettings
from open_rl.errors import InputError, RunError, first_line
from open_rl.model.export import WEIGHT_FILES, check_export_target
from open_rl.run_folder import check_writable
from open_rl.terminal.display import Task

log = logging.getLogger(__name__)

# Left over from an earlier upload, these would be loaded in place of the new files, or beside them.
_READ_BY_TRANSFORMERS = [
    *WEIGHT_FILES,
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
]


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
                self.hf_repo_id = HfApi().create_repo(str(self.hf_repo_id), private=True, exist_ok=True).repo_id
                if self.hf_repo_revision:
                    HfApi().create_branch(self.hf_repo_id, branch=self.hf_repo_revision, exist_ok=True)
            except Exception as error:
                raise InputError(
                    f"push_to_hub cannot write to {self.hf_repo_id} ({first_line(error)}). "
                    "Set HF_TOKEN to a token that may, or turn push_to_hub off."
                ) from error

    def pre_train(self) -> None:
        # After a resume, this makes up for an export that a kill cut short.
        if self.is_due(self.save_freq) and not (
            self.rl.position.updates or broadcast_object(self._step_folder.exists())
        ):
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
                with Task("Uploading", None):
                    HfApi().upload_folder(
                        repo_id=str(self.hf_repo_id),
                        folder_path=folder,
                        revision=self.hf_repo_revision,
                        commit_message=f"Step {self.step}",
                        delete_patterns=_READ_BY_TRANSFORMERS,
                    )
                log.info("Uploaded the model to %s.", self.hf_repo_id)
            except Exception as error:
                # Raising here would keep the checkpointer from its last save.
                problem = f"Uploading to {self.hf_repo_id} failed ({first_line(error)})."
                self.rl.halt.request(RunError(f"{problem} The model is in {folder}; the same command tries again."))
