from dataclasses import dataclass

from open_rl.settings import Settings, setting


@dataclass
class ModelSettings(Settings):
    """Model"""

    model_name_or_path: str | None = setting(None, "A Hugging Face hub id or a local folder. Required.")
    model_revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    tokenizer_name_or_path: str | None = setting(None, "Where the tokenizer is, if not with the model.")
    trust_remote_code: bool = setting(False, "Let the tokenizer run its own code. A model's code is never run.")
    ignore_config_fields: list[str] = setting(
        [], "Unknown fields of the model's config.json that you know to change nothing."
    )
    model_dtype: str | None = setting(
        None,
        "Precision of computation. Unset, it is bfloat16 on a GPU and float32 on a CPU. Weights stay float32.",
        choices=("float32", "bfloat16"),
    )


@dataclass
class LearnerSettings(Settings):
    """Learners and memory"""

    pack_length: int | None = setting(
        None,
        "Tokens in a training row. It sets memory use and never the result. Unset, it is chosen to fit.",
        minimum=1,
    )
    per_device_train_batch_size: int = setting(1, "Rows in one forward pass.", minimum=1)

    @property
    def learners_by_node(self) -> list[int]:
        return [1]
