"""A transformers sequence classifier as a reward. It is built in a worker of its own."""

from pathlib import Path
from typing import Any

from open_rl.errors import InputError, first_line

SEES_NO_PICTURES = (
    "The model of reward_model_path reads only text, and the samples have pictures. Use a judge or reward_fn."
)


def check_reward_model(name: str) -> None:
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file, is_peft_available

    try:
        config = AutoConfig.from_pretrained(Path(name).expanduser(), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot find the reward model {name} ({first_line(error)}). Check reward_model_path."
        ) from None
    if config.num_labels != 1 or not all(
        each.endswith("ForSequenceClassification") for each in config.architectures or []
    ):
        raise InputError(f"{name} is no sequence classifier with one output. Set reward_model_path to one.")
    if not is_peft_available() and find_adapter_config_file(str(Path(name).expanduser())):
        raise InputError(f"The reward model {name} has an adapter, which would be left out. Run `pip install peft`.")


def reward_model_class(name: str, device: str) -> type:
    """Returns the model as a class for `reward_fn`. A worker builds it, so the weights load there and nowhere else."""

    class reward_model:  # Its name is the one in the metrics.
        def __init__(self) -> None:
            from transformers import AutoModelForSequenceClassification, AutoTokenizer
            from transformers.utils import logging

            logging.disable_progress_bar()
            path = str(Path(name).expanduser())
            dtype = "float32" if device == "cpu" else "auto"
            self.tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
            self.model, loading = AutoModelForSequenceClassification.from_pretrained(
                path,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=False,
                weights_only=True,
                # transformers chooses these. A config.json could name a kernel on the hub, which is code too.
                attn_implementation=None,
                experts_implementation=None,
            )
            if loading["missing_keys"]:
                raise InputError(
                    f"The reward model {name} lacks {min(loading['missing_keys'])}, so it would score at random."
                )
            try:
                self.model.to(device).requires_grad_(False)
            except (AssertionError, RuntimeError) as error:  # torch without CUDA raises the former.
                raise InputError(
                    f"The reward model cannot run on {device} ({first_line(error)}). Change reward_model_device."
                ) from None

        def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
            return [self.score(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]

        def score(self, prompt: Any, completion: Any) -> float:
            if isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
                completion = [{"role": "assistant", "content": completion}]
            if any(isinstance(turn["content"], list) for turn in prompt + completion):
                raise InputError(SEES_NO_PICTURES)
            inputs: Any
            if self.tokenizer.chat_template:
                inputs = self.tokenizer.apply_chat_template(prompt + completion, return_tensors="pt")
            else:
                inputs = self.tokenizer(
                    "\n\n".join(turn["content"] for turn in prompt), completion[0]["content"], return_tensors="pt"
                )
            length = inputs["input_ids"].shape[1]
            if length > getattr(self.model.config, "max_position_embeddings", length):
                raise ValueError(f"the sample has {length} tokens, more than the reward model's context")
            return self.model(**inputs.to(device)).logits.item()

    return reward_model
