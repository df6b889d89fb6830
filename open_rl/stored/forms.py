"""The declared form of all that is stored, with its version.

These keys are written out by hand wherever they are used, so renaming a field of one of our classes changes no file.
Changing a form means raising `FORMAT_VERSION`, and teaching `migrations.py` the form before.
"""

from typing import TYPE_CHECKING, Any, TypedDict

from open_rl.errors import InputError

if TYPE_CHECKING:
    from numpy import ndarray

FORMAT_VERSION = 2

RUN_RECORD = "run.json"
CONFIG = "config.yaml"
CHECKPOINT_RECORD = "open_rl.json"
CHECKSUMS = "checksums.json"
AFTER_STEP = "after_step.pkl"
SERVER_RECORD = "checkpoint.json"
EXPORT_MARK = "open_rl_export.json"
MODEL_FILES = "model_files"
ADAPTER = "adapter"
LOCK = ".lock"
BEFORE_CHECKSUM = b"\nCRC-32 "
"""In after_step.pkl, between its content and its checksum."""

MACHINE_SETTINGS = ("model_dtype", "compile_model", "pack_length", "engine", "num_learners_per_node", "num_nodes")
"""Left unset, these follow the machine. Their values are then stored apart, and each start chooses them anew."""


class NewerFormat(InputError):
    """A later release has written this."""


def version_of(content: Any, subject: object) -> int:
    """Returns a form's version, and refuses one that is newer than ours. The first forms had no number."""
    version = int(content.get("format_version", 1))
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{subject} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade open-rl."
        )
    return version


class ContentForm(TypedDict):
    fingerprint: str
    description: str
    raw_rows: str | None


class ChangeForm(TypedDict):
    step: int
    name: str
    was: str
    now: str


class RecordForm(TypedDict):
    """run.json, and a checkpoint's open_rl.json. `record.py` says what each entry means."""

    format_version: int
    release: str
    run_id: str
    output_dir: str
    checkpoint_dir: str
    started_from: str | None
    planned_steps: int | None
    finished_at: int | None
    tracking_id: str
    uploaded: list[str]
    changes: list[ChangeForm]
    identity: dict[str, ContentForm]
    reader: str
    settings: dict[str, Any]
    implied: list[str]
    defaults: dict[str, Any]


class ExportMark(TypedDict):
    """open_rl_export.json, which tells an export from a folder that must not be replaced."""

    format_version: int
    base_fingerprint: str | None
    """For an adapter, of the model that it was trained on."""


class RemoteCopy(TypedDict):
    """step{N}.json in `remote_checkpoint_dir`."""

    format_version: int
    run_id: str
    output_dir: str
    checkpoint: dict[str, str]
    """Each file's object, by its path within the checkpoint."""
    run: dict[str, str]
    """The same for the run's folder."""
    traces_link: str | None
    """Where traces/ leads, under `rollouts_save_path`."""


class ServerRecord(TypedDict):
    """checkpoint.json, of a checkpoint that a client of the server has saved."""

    format_version: int
    base_fingerprint: str
    checksums: dict[str, int]
    """The CRC-32 of each other file."""
    base_model: str
    model: dict[str, Any]
    checkpoint_id: str
    checkpoint_type: str
    tinker_path: str
    time: str
    expires_at: str | None
    size_bytes: int
    user_metadata: dict[str, str] | None


class SamplingForm(TypedDict):
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    stop_ids: tuple[int, ...]
    stop_strings: tuple[str, ...]
    hidden_ids: frozenset[int]
    hidden_ending: str | None
    replays_mask: bool
    likeliest: int
    reports_routing: bool


class CompletionForm(TypedDict):
    token_array: "ndarray"
    logprob_array: "ndarray"
    utf8: bytes
    finish_reason: str
    policy_step: int | None
    sampling_mask: "ndarray | None"
    likeliest_ids: "ndarray | None"
    likeliest_logprobs: "ndarray | None"
    routing: "ndarray | None"


class TurnForm(TypedDict):
    prompt: "ndarray"
    completion: CompletionForm


class ScoreForm(TypedDict):
    reward: float | None
    correct: bool
    metrics: dict[str, float]
    failure: str | None
    detail: str
    shares: dict[str, float]
    extras: dict[str, Any]
    blame: str | None
    roles: dict[str, float | None]


class InteractionForm(TypedDict):
    opening: str
    messages: list[dict[str, Any]]
    turn_rewards: list[float]
    turn_roles: list[str]
    reward: float | None
    counts: dict[str, int]
    tool_seconds: float
    is_out_of_tokens: bool
    failure: str | None
    detail: str
    is_models_failure: bool


class PictureForm(TypedDict):
    size: tuple[int, int]
    content: bytes


class SampleForm(TypedDict):
    turns: list[TurnForm]
    score: ScoreForm
    interaction: InteractionForm | None


class GroupForm(TypedDict):
    task: str
    position: int
    """Of its prompt, in the task's stream."""
    policy_step: int
    samples: list[SampleForm]
    pictures: dict[str, PictureForm]
    """Those of all its samples, by key."""
    sampling: SamplingForm


class SamplesForm(TypedDict):
    rounds: list[list[GroupForm]]
    """The step's groups, in the rounds in which it took them."""
    passed_over: dict[str, list[int]]
    """By task, earlier positions that are yet to be trained on once this step is done."""


class DatumForm(TypedDict):
    tokens: "ndarray"
    positions: "ndarray"
    targets: "ndarray"
    inputs: dict[str, "ndarray"]
    episode: int
    sampling_mask: "ndarray | None"
    pictures: list[str]
    routing: "ndarray | None"


class ProgressForm(TypedDict):
    data: list[DatumForm]
    pictures: dict[str, PictureForm]
    updates: list[range]
    done: int
    metrics: dict[str, float]
    by_update: dict[str, list[float]]
    has_reference_logprobs: bool


class CreditForm(TypedDict):
    place: int
    """Of its sample, among all of the step's."""
    advantages: "ndarray"
    mask: "ndarray"


class AdvantagesForm(TypedDict):
    readings: dict[str, list["ndarray"]]
    """The critic's `values`, and the teacher's log-probs or likeliest tokens, for each episode that they have read."""
    credits: list[CreditForm]
    """Of the samples that are trained on."""


class UnfinishedStep(TypedDict):
    """train/unfinished_step.pt, of a checkpoint that was saved between two updates."""

    format_version: int
    samples: SamplesForm | None
    """Only the first rank holds them."""
    advantages: AdvantagesForm
    progress: ProgressForm
    skipped: int
    skipped_in_a_row: int


class TaskQueueForm(TypedDict):
    position: int
    passed_over: list[int]
    held_sampling: dict[str, Any]
    held_weight: float | None
    owed: float
    """The prompts that the mix owes the task."""
    solved: list[int]
    weights: tuple["ndarray", "ndarray"]
    """Rows, and their weights."""


class QueueForm(TypedDict):
    step: int
    episodes: int
    tasks: dict[str, TaskQueueForm]


class DemonstrationsForm(TypedDict):
    batches: int
    """How many the loader of SFT or DPO has given, since the start of its stage."""


class ControlForm(TypedDict):
    held_lr: float | None
    held_beta: float | None
    skipped: int
    skipped_in_a_row: int


class TrainState(TypedDict):
    """What we add to OLMo-core's own entries in train/rank{N}.pt, and in after_step.pkl."""

    format_version: int
    data_loader: QueueForm | DemonstrationsForm
    train_module: ControlForm
    callbacks: dict[str, Any]
    callback_classes: dict[str, str]
    pending_metrics: dict[int, dict[str, float]]
    pending_reductions: dict[str, Any]
