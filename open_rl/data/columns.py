"""Recognises a row's columns: open-instruct's, verl's, TRL's, ShareGPT's, and those of the usual benchmarks."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from open_rl.data import guesses, nemo_gym
from open_rl.data.answers import RowAnswer, is_humaneval, read_answer, read_rubric, read_verifier
from open_rl.data.cells import as_text, column_key, structured, with_plain_floats
from open_rl.data.choices import Choices, read_choices, with_options
from open_rl.data.code_columns import is_python, mbpp_prompt
from open_rl.data.code_layouts import read_code_row
from open_rl.data.media import has_a_stored_picture, has_media, may_have_media, prompt_has_media, without_origins
from open_rl.data.messages import Message, has_question, parse_prompt, read_messages
from open_rl.data.passages import unseen_passage
from open_rl.data.row import Row, named
from open_rl.data.row_pictures import RowPictures
from open_rl.data.sections import OPENINGS, open_thinking
from open_rl.data.settings import DataSettings
from open_rl.data.template_variables import read_functions, read_template_variables
from open_rl.data.tool_columns import ToolChoice, read_tool_choice
from open_rl.pictures.picture import SLOT, Picture, opened, pictures_in, with_parts, without_marks

PROMPT_COLUMNS = (
    "messages",
    nemo_gym.PROMPT,
    "prompt",
    "question",
    "problem",
    "conversations",
    "question_stem",
    "convo",
)
_TOOL_COLUMNS = ("tools", "env_config", "environment")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?[\d.,\s]*")


class TrainerState(NamedTuple):
    """What a reward function gets as `trainer_state`, under TRL's names."""

    global_step: int = 0
    """The steps that were finished when the sample was asked for."""
    max_steps: int = 1
    epoch: float = 0.0


class RawCells(NamedTuple):
    """What a peer would pass to a reward function, where that differs from what we pass."""

    prompt: Any
    data_source: Any = None
    """Where `verifier_key` names another column for it."""


@dataclass
class Example:
    """A row as it is understood."""

    messages: list[Message]
    ground_truth: Any
    """For verifiers: text, or a list of texts. An object stays one, for a reward function."""
    verifier: str | list[str] | None
    """The verifier that the row names."""
    usual_verifier: str | None
    """What rows of its layout are checked with, if neither it nor the settings name one."""
    is_chat: bool
    """Whether the source held messages rather than plain text."""
    columns: dict[str, Any]
    """The row's other columns, for reward functions."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """From its columns `tools`, `functions` and `chat_template_kwargs`."""
    raw: RawCells | None = None
    """Set only with `raw_reward_arguments` true."""
    raw_truth: Any = None
    """The ground truth as the data has it, unless `raw_reward_arguments` is false."""
    traits: tuple[str, ...] = ()
    """What about the row is counted and checked at the start."""
    opens_thinking: bool = False
    """Whether the prompt ends within <think>, so that the completion begins there."""
    trainer_state: TrainerState = field(default_factory=TrainerState)
    prompt_column: str | None = None
    """The header of the one column that `columns` lacks."""
    starter_code: str = ""
    """What the answer's program goes on from, as in HumanEval."""
    tool_choice: ToolChoice | None = None
    """None where the row has none of the columns for it."""
    for_system: str | None = None
    """Describes its tools in the system turn, where the template does not show them."""
    own_messages: list[Message] | None = None
    """The row's, where `messages` had to be rewritten for the template."""
    options: tuple[str, ...] = ()
    """The texts of A, B and so on, in a multiple-choice row."""
    truth_for: dict[str, Any] = field(default_factory=dict)
    """What `choice` or `rubric` checks in place of `ground_truth`, which then is for the other verifiers."""
    pictures: dict[str, Picture] = field(default_factory=dict)
    """By key, the pictures that its messages have marks for, and those in its columns."""

    @property
    def prompt(self) -> str | list[Message]:
        """The prompt in the form that the source has it: text or messages."""
        messages = self.own_messages or self.messages
        if self.is_chat:
            return [with_parts(turn, self.pictures) for turn in copy.deepcopy(messages)]
        return without_marks("".join(turn["content"] for turn in messages), self.pictures, SLOT)

    @property
    def shown_pictures(self) -> list[Picture]:
        """The pictures that the model gets, each once, in the order of its messages."""
        text = "".join(turn["content"] for turn in self.messages)
        return list(dict.fromkeys(pictures_in(text, self.pictures)))

    @property
    def question(self) -> str:
        """The text of the user's last message."""
        last = next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")
        return without_marks(last, self.pictures)

    @property
    def all_columns(self) -> dict[str, Any]:
        """`columns`, with the prompt under its own header."""
        prompt = {self.prompt_column: self.prompt} if self.prompt_column else {}
        return prompt | self.columns

    @property
    def row(self) -> dict[str, Any]:
        """All its columns as an environment or an agent gets them: with plain floats, and with opened pictures."""
        row = with_plain_floats(self.all_columns)
        return opened(row) if self.pictures else row

    @property
    def given_truth(self) -> Any:
        """The ground truth that reward functions get, and that traces show."""
        return self.ground_truth if self.raw_truth is None else self.raw_truth


def read_example(row: dict[str, Any], place: str, settings: DataSettings) -> Example:
    """Finds a row's prompt, ground truth and verifier, whichever of the known layouts it has."""
    found = RowPictures(row, place, settings.ignore_images)
    row = found.row
    cells = Row(row, place)
    # These two columns are verl's own, so where no setting decides, such a row is read as verl reads it.
    is_verl_row = "reward_model" in cells and "data_source" in cells
    prefers_prompt = is_verl_row if settings.prefer_prompt_column is None else settings.prefer_prompt_column
    last_turn = settings.last_assistant_turn or ("keep" if is_verl_row else None)

    # The prompt's column, and the answer.
    prompt_keys: tuple[str, ...] = ("prompt", *PROMPT_COLUMNS) if prefers_prompt else PROMPT_COLUMNS
    prompt_key, prompt = cells.first(*named(settings.sft_messages_key) or prompt_keys)
    is_mbpp = prompt_key is None and not settings.sft_messages_key and "text" in cells and "test_list" in cells
    if is_mbpp:
        prompt_key = "text"
        prompt = mbpp_prompt(cells.get("text"), cells.get("test_list"))
    code = read_code_row(cells)
    if code and not settings.sft_messages_key and prompt_key in code.in_place_of:
        prompt_key, prompt = code.prompt_key, code.prompt
    is_nemo_gym_row = prompt_key == nemo_gym.PROMPT
    if is_nemo_gym_row:
        prompt = nemo_gym.as_chat(cells)
        last_turn = last_turn or "keep"
    elif prompt_key == "question" and cells.get("question.stem"):  # As in ARC's own files.
        prompt = cells.get("question.stem")
    prompt = parse_prompt(prompt, place)
    is_chat = isinstance(prompt, list | dict)
    verifier = read_verifier(cells, place, settings)
    answer = read_answer(cells, "math" if prompt_key == "problem" else None, verifier, settings)
    if code and not settings.ground_truths_key:
        answer = RowAnswer(code.tests, code.tests, code.verifier)

    # The messages that the model gets.
    messages = found.placed(read_messages(prompt, place))
    ends_with_assistant = bool(messages) and messages[-1]["role"] == "assistant"
    is_transcript = prompt_key not in ("prompt", nemo_gym.PROMPT) and not settings.sft_messages_key
    if ends_with_assistant and (is_transcript or last_turn in (None, "drop")):
        # It is the reference answer, which the model must not see.
        messages = messages[:-1]
        prompt = prompt[:-1] if isinstance(prompt, list) else []
    if not has_question(messages):  # An environment may bring it, and the row's instructions still hold then.
        system = [turn for turn in messages if turn["role"] == "system" and turn["content"].strip()]
        messages = [*system, {"role": "user", "content": ""}] if system else []

    columns = {str(name).strip(): value for name, value in row.items() if column_key(name) != prompt_key}
    example = Example(messages, as_text(answer.text), verifier, answer.usual_verifier, is_chat, columns)
    example.pictures = found.pictures

    # What some layouts add: starter code, options, a passage or a rubric.
    if code:
        example.starter_code = code.starter_code
    elif is_humaneval(cells) and is_python(cells.get("prompt")):
        example.starter_code = cells.get("prompt")
    if settings.show_choices and (choices := read_choices(cells, answer.raw, bool(settings.ground_truths_key))):
        _add_choices(example, choices)
        if not is_nemo_gym_row:  # Its prompts are complete, in forms of their own.
            example.messages = with_options(messages, choices.texts, cells)
    elif is_nemo_gym_row and messages and not answer.usual_verifier and "rubric" not in cells:
        example.usual_verifier = nemo_gym.usual_verifier(messages[-1]["content"], example.ground_truth)
    passage = None if is_chat or not messages else unseen_passage(cells, prompt_key, example.question)
    if passage and settings.show_passage:
        example.messages = [{"role": "user", "content": f"{passage}\n\n{example.messages[-1]['content']}"}]
    if (rubric := read_rubric(cells)) and not settings.ground_truths_key:
        _add_rubric(example, rubric)

    # What tools, reward functions and the chat template get.
    example.prompt_column = next((str(name).strip() for name in row if column_key(name) == prompt_key), None)
    if any(key in cells for key in _TOOL_COLUMNS):
        example.tool_choice = read_tool_choice(*map(cells.get, _TOOL_COLUMNS))
    if settings.raw_reward_arguments is not False:
        example.raw_truth = with_plain_floats(answer.raw)
    if settings.raw_reward_arguments:
        given_prompt = example.prompt if example.pictures else with_plain_floats(prompt)
        example.raw = RawCells(given_prompt, verifier if settings.verifier_key else None)
    elif "extra_info" in columns:
        columns["extra_info"] = structured(columns["extra_info"])
    if settings.raw_reward_arguments is not False:
        example.columns = with_plain_floats(columns)
    functions = read_functions(cells)
    variables = read_template_variables(cells, functions, place)
    if settings.template_columns != "ignore":
        example.template_variables = variables
    if messages:  # With a tokenizer, `chat.py` decides this anew from the whole prompt.
        ending = messages[-1]["content"].rstrip()
        is_continued = messages[-1]["role"] == "assistant" and settings.last_assistant_turn == "continue"
        example.opens_thinking = ending.endswith(OPENINGS) or (is_continued and bool(open_thinking(ending)))

    # The traits, which are counted and checked at the start.
    has_two_prompts = (
        prompt_key == "messages" and settings.prefer_prompt_column is None and not settings.sft_messages_key
    )
    unread = without_origins(row) if example.pictures else row
    is_media = has_media(unread) or prompt_has_media(prompt)
    has_a_stray_picture = not example.pictures and has_a_stored_picture(row)
    traits = {
        "mbpp": is_mbpp,
        guesses.TWO_PROMPTS: has_two_prompts and _asks_something_else(cells, messages, found),
        guesses.PASSAGE: bool(passage) and settings.show_passage is None,
        guesses.LAST_ASSISTANT_TURN: ends_with_assistant and prompt_key == "prompt" and last_turn is None,
        guesses.VERL_GSM8K: is_verl_row and str(verifier).lower() == "openai/gsm8k",
        guesses.GRADED_LAYOUT: is_nemo_gym_row or bool(rubric) or "expected_answer" in cells,
        guesses.PICTURES: bool(example.pictures),
        guesses.MEDIA: is_media,
        guesses.MEDIA_OR_CONTAINER: not is_media and (may_have_media(unread) or has_a_stray_picture),
        guesses.TOTAL: _is_a_total(prompt, example.ground_truth),
        guesses.FUNCTIONS: bool(functions),
        guesses.IGNORED_COLUMNS: bool(variables) and not example.template_variables,
    }
    example.traits = tuple(name for name, holds in traits.items() if holds)
    if example.tool_choice:
        example.traits += tuple(example.tool_choice.traits)
    return example


def _add_choices(example: Example, choices: Choices) -> None:
    example.options = tuple(choices.texts)
    example.usual_verifier = "choice"
    if choices.is_named_by_text:
        example.truth_for["choice"] = choices.answer
    else:
        example.ground_truth = choices.answer


def _add_rubric(example: Example, rubric: Any) -> None:
    if example.ground_truth is None:
        example.ground_truth = rubric
        example.usual_verifier = "rubric"
        return
    example.truth_for["rubric"] = rubric
    # Beside an answer, plain text may be a marker's notes, and no list of criteria.
    if example.usual_verifier is None and not isinstance(rubric, str):
        example.usual_verifier = "rubric"


def _asks_something_else(cells: Row, messages: list[Message], found: RowPictures) -> bool:
    """Whether the row's `prompt` differs from its `messages`. open-instruct's is only for people to read."""
    if not cells.first("prompt").key or ("dataset" in cells and "ground_truth" in cells):
        return False
    prompt = parse_prompt(cells.get("prompt"), cells.place)
    turns = [(turn["role"], turn["content"].strip()) for turn in messages]
    if isinstance(prompt, list | dict):
        others = found.placed(read_messages(prompt, cells.place))
        return turns != [(turn["role"], turn["content"].strip()) for turn in others]
    # Text often repeats just the question, without the instructions around it.
    return not any(str(prompt).strip() in content for role, content in turns if role == "user")


def _is_a_total(prompt: Any, answer: Any) -> bool:
    """A spreadsheet's last row often sums up its columns."""
    is_named_so = isinstance(prompt, str) and _TOTAL.fullmatch(prompt.strip())
    return bool(is_named_so and isinstance(answer, str) and _FIGURE.fullmatch(answer))
