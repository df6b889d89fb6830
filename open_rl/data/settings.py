from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from open_rl.settings import Settings, Unused, setting

DEFAULT_TASK = "default"
"""The name of the one task that flat settings build."""
OWN_TASKS = "builtin:environment"
"""The source that stands for the tasks that an environment brings."""


@dataclass(frozen=True)
class DataSettings(Settings):
    """Data"""

    dataset_mixer_list: list[Any] = setting(
        [], "Training data, as SOURCE AMOUNT pairs. An amount with a dot is a fraction; without one, a row count."
    )
    dataset_mixer_list_splits: list[str] = setting(
        [], "One split for all training sources, or one each. Unset, it is the only one, or train."
    )
    dataset_mixer_eval_list: list[Any] = setting(
        [], "Eval data, written like dataset_mixer_list. A mapping from names to sources names them."
    )
    dataset_mixer_eval_list_splits: list[str] = setting(
        [], "One split for all eval sources, or one each. Unset, it is the only one, or test."
    )
    holdout_share: float | None = setting(
        None,
        "This share of each training source's prompts is evaluated on, and never trained on.",
        above=0,
        maximum=0.99,
    )
    hold_out_eval: bool = setting(
        True, "No eval row is trained on, unless the eval set is the whole training set. False lets the two overlap."
    )
    filter_eval_rows: bool = setting(
        False,
        "Drop eval rows as training rows are dropped: those that are too long, or lack a prompt or an answer. That "
        "changes the benchmark. Else every eval row is kept, and one that cannot be used is refused.",
    )
    sft_messages_key: str | None = setting(
        None, "The column that holds the prompt, or a path such as extra_info.question. Unset, it is recognised."
    )
    ground_truths_key: str | None = setting(None, "The column or path that holds the answer. Unset, it is recognised.")
    verifier_key: str | None = setting(None, "The column or path that names the verifier. Unset, it is recognised.")
    show_choices: bool = setting(
        True, "Show a multiple-choice row's options in its prompt, and take its answer as one of them."
    )
    chat_template_name: str | None = setting(
        None,
        "A template of ours or of your open-instruct, a Jinja file, or a model that has one. "
        "Unset, it is the tokenizer's own, or else plain text.",
        is_path=True,
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {},
        "Variables for the template, such as enable_thinking, as a mapping or JSON. A row's column of this name wins.",
    )
    template_columns: str | None = setting(
        None,
        "What to do with a row's tools, functions and chat_template_kwargs. Unset, a row whose prompt cannot show "
        "them is refused. optional: that prompt goes without them. ignore: every prompt does, as in TRL.",
        choices=("optional", "ignore"),
    )
    apply_chat_template: str | None = setting(
        None,
        "Which prompts go through the chat template. With messages, a prompt that is plain text does not. "
        "Unset, all do but those that have been through it already.",
        choices=("always", "messages", "never"),
    )
    last_assistant_turn: str | None = setting(
        None,
        "For a prompt column that ends with the assistant's turn: drop it as a reference answer, continue it, or keep "
        "it and begin a new turn. Unset, verl's rows keep it and others are refused.",
        choices=("drop", "continue", "keep"),
    )
    show_passage: bool | None = setting(
        None, "Put a row's context, passage or article before its question. Unset, such rows are refused."
    )
    prefer_prompt_column: bool | None = setting(
        None, "Where a row has both prompt and messages, take prompt. Unset, the two must ask the same."
    )
    raw_reward_arguments: bool | None = setting(
        None,
        "Unset, reward functions get the ground truth as the data has it. False makes it text. True also passes the "
        "prompt as it is, and exactly TRL's arguments.",
    )
    ignore_images: bool = setting(False, "Leave out all pictures, videos and audio, and train on the text beside them.")
    system_prompt_override_file: str | None = setting(
        None, "A text file that becomes every prompt's system turn.", is_path=True
    )
    add_bos: bool = setting(False, "Start each prompt with the BOS token, unless it already does.")
    max_prompt_token_length: int | None = setting(
        None,
        "Longer training prompts are dropped and counted, never cut. Unset, it is what the model's context leaves "
        "beside response_length.",
        minimum=1,
    )

    @property
    def has_eval(self) -> bool:
        return bool(self.dataset_mixer_eval_list or self.holdout_share)

    def unused(self) -> Iterator[Unused]:
        if self.apply_chat_template == "never":
            yield from self.without_effect(
                ["chat_template_name", "chat_template_kwargs"], "while apply_chat_template is never"
            )
        if self.sft_messages_key and self.prefer_prompt_column:
            yield from self.without_effect(["prefer_prompt_column"], "while sft_messages_key names the column")
        if not self.dataset_mixer_eval_list:
            yield from self.without_effect(["dataset_mixer_eval_list_splits"], "without dataset_mixer_eval_list")
