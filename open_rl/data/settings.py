from dataclasses import dataclass
from typing import Any

from open_rl.settings import Settings, setting


@dataclass(frozen=True)
class DataSettings(Settings):
    """Data"""

    dataset_mixer_list: list[Any] = setting(
        [], "Training data, as SOURCE AMOUNT pairs. An amount with a dot is a fraction; without one, a row count."
    )
    dataset_mixer_list_splits: list[str] = setting(
        [], "One split for all training sources, or one each. Unset, it is the only one, or train."
    )
    dataset_mixer_eval_list: list[Any] = setting([], "Eval data, written like dataset_mixer_list.")
    dataset_mixer_eval_list_splits: list[str] = setting(
        [], "One split for all eval sources, or one each. Unset, it is the only one, or test."
    )
    sft_messages_key: str | None = setting(None, "The column that holds the prompt. Unset, it is recognised.")
    ground_truths_key: str | None = setting(None, "The column that holds the answer. Unset, it is recognised.")
    verifier_key: str | None = setting(None, "The column that names the verifier. Unset, it is recognised.")
    chat_template_name: str | None = setting(
        None,
        "A named template or the path of a Jinja file. Unset, it is the tokenizer's own, or else plain text.",
        is_path=True,
    )
    system_prompt_override_file: str | None = setting(
        None, "A text file that becomes every prompt's system turn.", is_path=True
    )
    add_bos: bool = setting(False, "Start each prompt with the BOS token, unless it already does.")
    max_prompt_token_length: int = setting(256, "Longer prompts are dropped and counted, never cut.", minimum=1)

    def check(self) -> None:
        if not self.dataset_mixer_eval_list:
            self.refuse_unused(["dataset_mixer_eval_list_splits"], "without dataset_mixer_eval_list")
