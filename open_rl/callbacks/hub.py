"""A repository on the Hugging Face hub, to which a run uploads its final model."""

import hashlib
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, RepoFile

from open_rl.callbacks.settings import ExportSettings
from open_rl.errors import InputError
from open_rl.model.export import WEIGHT_FILES

# Left over from an earlier upload, these would be loaded in place of the new files, or beside them.
_READ_BY_TRANSFORMERS = [
    *WEIGHT_FILES,
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
]
_ANY_WEIGHTS = ("*.safetensors", "*model*.bin", "*.gguf", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.onnx")


class Repository:
    """The branch that gets the model. Building this creates the repository and the branch, if need be."""

    def __init__(self, settings: ExportSettings) -> None:
        self._settings = settings
        self._hub = HfApi()
        self.name = self._hub.create_repo(
            str(settings.hf_repo_id), private=settings.hub_private_repo, exist_ok=True
        ).repo_id
        self._branch = settings.hf_repo_revision or "main"
        self._refuse_public()
        if settings.hf_repo_revision:
            self._hub.create_branch(self.name, branch=self._branch, exist_ok=True)

    def check(self, uploaded: list[str], export: Path) -> list[str]:
        """Refuses an upload that would publish the model or replace another, unless the settings say so.

        The run's own weights are those with a hash in `uploaded`, and those in its `export`. Returns the hashes of
        those that the branch holds.
        """
        self._refuse_public()
        if self._settings.hf_repo_overwrite:
            return []
        held = self.weights()
        if self._branch != "main":
            held -= self.weights("main")  # A new branch begins with them, and they stay where they are.
        foreign = held - set(uploaded)
        if foreign:  # Hashing the export is slow, so it is done only if it can matter.
            foreign -= {_sha256(path) for path in export.glob("*.safetensors")}
        if foreign:
            raise InputError(
                f"The branch {self._branch} of {self.name} holds a model that is not this run's, and push_to_hub would "
                "replace it. Choose another hf_repo_id or hf_repo_revision, or set hf_repo_overwrite."
            )
        return sorted(held)

    def weights(self, branch: str | None = None) -> set[str]:
        """Returns the hashes of the weight files at the top of a branch."""
        hashes = set()
        for entry in self._hub.list_repo_tree(self.name, revision=branch or self._branch):
            if isinstance(entry, RepoFile) and any(fnmatch(entry.path, pattern) for pattern in _ANY_WEIGHTS):
                hashes.add(entry.lfs.sha256 if entry.lfs else entry.blob_id)
        return hashes

    def upload(self, folder: Path, message: str) -> None:
        self._hub.upload_folder(
            repo_id=self.name,
            folder_path=folder,
            revision=self._settings.hf_repo_revision,
            commit_message=message,
            delete_patterns=_READ_BY_TRANSFORMERS,
        )

    def _refuse_public(self) -> None:
        if self._settings.hub_private_repo and not self._hub.model_info(self.name).private:
            raise InputError(
                f"{self.name} is public, so push_to_hub would publish the model. Make it private, choose another "
                "hf_repo_id, or set hub_private_repo false."
            )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
