import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from open_rl.errors import InputError
from open_rl.settings import Settings, Unused, setting


@dataclass(frozen=True)
class ModelSettings(Settings):
    """Model"""

    model_name_or_path: str | None = setting(
        None, "A Hugging Face hub id or folder, or a checkpoint: ours or OLMo-core's. Required.", is_path=True
    )
    model_revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    tokenizer_name_or_path: str | None = setting(None, "Where the tokenizer is, if not with the model.", is_path=True)
    tokenizer_revision: str | None = setting(
        None, "Branch, tag or commit of a hub tokenizer. Unset, the model's own follows model_revision."
    )
    max_position_embeddings: int | None = setting(
        None,
        "Extends the model's context to this many tokens, also in exports. RoPE is not rescaled.",
        minimum=1,
    )
    trust_remote_code: bool = setting(False, "Let the tokenizer run its own code. A model's code is never run.")
    ignore_config_fields: list[str] = setting(
        [], "Unknown fields of the model's config.json to ignore instead of refusing the model."
    )
    try_untested_family: bool = setting(
        False, "Try a model_type that is not among the tested ones. It must still agree with transformers at the start."
    )
    model_dtype: str | None = setting(
        None,
        "Precision of computation. Unset, it is bfloat16 on a GPU and float32 on a CPU. Weights stay float32.",
        choices=("float32", "bfloat16"),
    )
    mm_processor_kwargs: dict[str, Any] = setting(
        {}, "Options for the processor of pictures, such as max_pixels or do_image_splitting, as a mapping or JSON."
    )
    train_vision_tower: bool = setting(False, "Also train the vision tower and its projector. Else they are frozen.")

    def unused(self) -> Iterator[Unused]:
        names = {"model_revision": self.model_name_or_path}
        names["tokenizer_revision"] = self.tokenizer_name_or_path or self.model_name_or_path
        for revision, name in names.items():
            if name and os.path.isdir(os.path.expanduser(name)):
                yield from self.without_effect([revision], f"because {name} is a local folder")

    def require_name(self) -> str:
        if not self.model_name_or_path:
            raise InputError("No model is given. Set model_name_or_path to a Hugging Face hub id or a local folder.")
        return self.model_name_or_path


@dataclass(frozen=True)
class LoraSettings(Settings):
    """LoRA"""

    use_peft: bool = setting(False, "Train a LoRA adapter, and leave the model's own weights as they are.")
    lora_r: int | None = setting(None, "The adapter's rank. Unset, it is 16.", minimum=1, maximum=4096)
    lora_alpha: float | None = setting(
        None, "The adapter is scaled by this over lora_r. Unset, it is 32.", above=0, maximum=1e9
    )
    lora_target_modules: list[str] = setting(
        [], "The layers to adapt, such as q_proj or lm_head. Unset, it is all-linear: all but lm_head."
    )

    def unused(self) -> Iterator[Unused]:
        if not self.use_peft:
            yield from self.without_effect([], "while use_peft is off")
