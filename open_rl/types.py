"""What flows through a run, in the order in which it is made: Completion, Turn, Sample, Group, Datum.

Tokens are held in arrays, at 4 bytes each, and are never changed. The examples follow one sample: the prompt [5, 6, 7]
is answered with [8, 9, 0], where 0 ends the answer. Negative ids stand for a picture, as `pictures/tokens.py` tells.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from open_rl.pictures.picture import NO_PICTURES, Picture, Pictures
from open_rl.pictures.tokens import continues_a_run, run_starts

if TYPE_CHECKING:
    from open_rl.data.prompts import Prompt

Tokens = Sequence[int] | np.ndarray

OUT_OF_BUDGET = "budget"
"""The failure of an agent that cannot cope with the end of its tokens or turns."""

DEFAULT_ROLE = "policy"
"""The role of a turn for which none is named."""

MASK_END = -1
"""Ends each token's list of ids in a sampling mask."""

LONGEST_MASK = 256
"""The most ids that are listed for one token."""

IMPOSSIBLE = -9999.0
"""The log-prob of a token that could not be drawn. It is finite, as in vLLM's replies."""

# These two inputs of a Datum are (targets, k): the sampler's likeliest tokens.
LIKELIEST_IDS = "likeliest_ids"
LIKELIEST_LOGPROBS = "likeliest_logprobs"


def as_tokens(tokens: Tokens) -> np.ndarray:
    return np.asarray(tokens, np.int32)


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenates the arrays. A lone one is shared, not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Returns the length of the longest common prefix. It never ends within a picture's run of tokens."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    length = int(differs.argmax()) if differs.any() else length
    if length and first[length - 1] < 0 and (continues_a_run(first, length) or continues_a_run(second, length)):
        return int(run_starts(first[:length]).max(initial=0))
    return length


def mean_reward(rewards: Iterable[float | None]) -> float | None:
    """Returns the mean of those that are not None, if there are any."""
    scored = [reward for reward in rewards if reward is not None]
    return fmean(scored) if scored else None


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a sample ends."""

    max_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    top_k: int = 0
    """0 is off. It acts before `top_p`."""
    hidden_ids: frozenset[int] = frozenset()
    """Tokens that are no part of a sample's text, such as BOS."""
    hidden_ending: str | None = None
    """A stop string that is no part of the text either: the end of the turn, where that is no single token."""
    replays_mask: bool = False
    """Whether training takes log-probs among the tokens that `top_k` and `top_p` keep."""
    likeliest: int = 0
    """How many of the likeliest tokens the engine reports at each position."""
    reports_routing: bool = False
    """Whether the engine reports which experts each token passes."""

    @property
    def is_truncated(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def has_mask(self) -> bool:
        return self.replays_mask and self.is_truncated and self.temperature > 0


class Alternatives(NamedTuple):
    """What else the engine could have drawn, as far as training needs it."""

    sampling_mask: np.ndarray | None = None
    """For each sampled token, the ids that `top_k` and `top_p` kept, and then `MASK_END`: [8, 3, -1, 9, -1, -1].
    A list is empty where it would pass `LONGEST_MASK`. It is None if the engine does not report them."""
    likeliest_ids: np.ndarray | None = None
    """(sampled, likeliest) int32."""
    likeliest_logprobs: np.ndarray | None = None
    """(sampled, likeliest) float32."""

    @classmethod
    def joined(cls, parts: Sequence["Alternatives"]) -> "Alternatives":
        """Concatenates the alternatives of consecutive stretches of tokens. A field that any of them lacks is None."""
        fields = []
        for arrays in zip(*parts, strict=True):
            is_missing = any(array is None for array in arrays)
            fields.append(None if is_missing else joined(list(arrays)))
        return cls(*fields)


@dataclass(frozen=True, eq=False)
class Completion:
    """What one call of an engine sampled. `tokens` and `text` make a new copy at each read."""

    token_array: np.ndarray
    """(sampled,) int32: [8, 9, 0]. It ends with the stop id, or with the token that completed a stop string."""
    logprob_array: np.ndarray
    """(sampled,) float32: [-0.7, -0.1, -0.2]."""
    utf8: bytes
    """The decoded text. As a `str`, one emoji would make each of its characters take 4 bytes."""
    finish_reason: str
    """`stop` or `length`."""
    policy_step: int | None = None
    """The step of the weights that began it, where an engine may have begun it later than it was asked."""
    alternatives: Alternatives = field(default_factory=Alternatives)
    routing: np.ndarray | None = None
    """(read, blocks, experts per token): the experts that the router chose for each token that the engine read. That
    is the prompt and all sampled tokens but the last, without those whose routing the previous turn holds."""

    @classmethod
    def of(
        cls, tokens: Tokens, logprobs: Sequence[float], text: str, finish_reason: str, policy_step: int | None = None
    ) -> "Completion":
        utf8 = text.encode(errors="surrogatepass")
        return cls(as_tokens(tokens), np.array(logprobs, np.float32), utf8, finish_reason, policy_step)

    @property
    def length(self) -> int:
        return len(self.token_array)

    @property
    def tokens(self) -> list[int]:
        return self.token_array.tolist()

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="surrogatepass")


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of an engine: the ids that it was given, and those that it sampled."""

    prompt: np.ndarray
    """(given,) int32: [5, 6, 7]. In a later turn this is the whole context, earlier turns included."""
    completion: Completion

    def extends(self, earlier: "Turn") -> bool:
        """Whether this prompt begins with all of an earlier turn, its prompt and its completion."""
        # Bytes compare faster than arrays, and without handing the interpreter to another thread and back.
        prompt = as_tokens(self.prompt).tobytes()
        before = as_tokens(earlier.prompt).tobytes()
        sampled = as_tokens(earlier.completion.token_array).tobytes()
        return prompt.startswith(before) and prompt.startswith(sampled, len(before))

    def after(self, earlier: "Turn") -> "Turn":
        """Returns this turn without the part of its routing that the earlier turn holds already."""
        routing = self.completion.routing
        if routing is None or earlier.completion.routing is None or not self.extends(earlier):
            return self
        known = len(earlier.prompt) + earlier.completion.length - 1
        return Turn(self.prompt, dataclasses.replace(self.completion, routing=routing[known:].copy()))


@dataclass
class Score:
    """What the rewards together make of a sample."""

    reward: float | None = None
    """None for an unscored sample, which is left out of the baseline and the loss."""
    correct: bool = False
    """Whether every verifier passed and every function's `acc` or `correct` holds; with neither, see
    `rewards.checkers.counts_as_correct`."""
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    """The cause, such as `timeout`."""
    detail: str = ""
    """What failed and how, in one line. A traceback may follow."""
    shares: dict[str, float] = field(default_factory=dict)
    """The terms that add up to the reward, by name."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What reward functions have noted with `log_extra`."""
    blame: str | None = None
    """Whose failure it is: `model`, and the sample is wrong, or `machinery`, and it is unscored."""
    roles: dict[str, float | None] = field(default_factory=dict)
    """Each role's whole reward, where an episode gives them apart. `reward` is then their mean. A role with None is
    not trained."""

    @property
    def every_reward(self) -> list[float]:
        """The roles' rewards, or else the one reward. An unscored sample has none."""
        if self.reward is None:
            return []
        return [reward for reward in self.roles.values() if reward is not None] or [self.reward]

    def adjust(self, name: str, change: Callable[[float], float]) -> None:
        """Changes the reward, and likewise each role's. The difference is noted as a share."""
        before = self.reward or 0.0
        self.roles = {role: None if reward is None else change(reward) for role, reward in self.roles.items()}
        of_roles = mean_reward(self.roles.values())
        self.reward = change(before) if of_roles is None else of_roles
        self.shares[name] = self.reward - before


@dataclass
class Interaction:
    """What happened in an episode with tools, an environment or an agent, beside its tokens."""

    opening: str = ""
    """What the environment added to the prompt."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The messages after the prompt, in TRL's form. One that the model wrote also has its whole text under `sampled`,
    and under `pieces` its number of turns, if it was sampled in several."""
    turn_rewards: list[float] = field(default_factory=list)
    """(turns,) what each turn has earned of the environment's reward."""
    turn_roles: list[str] = field(default_factory=list)
    """(turns,) the role that took each turn. It counts only in a group that has rewards by role."""
    reward: float | None = None
    """The environment's or the agent's. None where they give none."""
    role_rewards: dict[str, float | None] = field(default_factory=dict)
    """Each role's reward, if it is given by role; `reward` is their mean. Needed only until the episode is scored."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The numbers that came with that reward. They are needed only until the episode is scored."""
    counts: Counter[str] = field(default_factory=Counter)
    """`calls`, `results_cut`, `max_steps`, and `failures_CAUSE`."""
    tool_seconds: float = 0.0
    is_out_of_tokens: bool = False
    opens_thinking: bool = False
    """Whether the last reply's prompt ended within thinking. It is needed only until the episode is scored."""
    start_of_last_reply: str = ""
    """What that reply has before its last turn, if some of it was forced. It too is needed only until then."""
    failure: str | None = None
    """Why the episode has not come to its end, with `detail`."""
    detail: str = ""
    is_models_failure: bool = False
    environment: bytes | None = None
    """A pickled copy for reward functions, until they have run."""

    def roles_of_messages(self) -> list[str]:
        """Returns for each message the role that wrote it, or that was the next to take a turn after it."""
        roles = []
        turn = 0
        for message in self.messages:
            roles.append(self.turn_roles[min(turn, len(self.turn_roles) - 1)])
            turn += message.get("pieces", 1) if "sampled" in message else 0
        return roles


@dataclass
class Sample:
    """One attempt at a prompt, with its score. A plain answer has one turn."""

    turns: list[Turn]
    """An episode that failed before its first turn has one with no tokens."""
    score: Score = field(default_factory=Score)
    interaction: Interaction | None = None
    pictures: dict[str, Picture] = field(default_factory=dict)
    """The row's, and those that arrived during the episode."""

    @classmethod
    def written(cls, text: str, tokens: Tokens) -> "Sample":
        """Returns a plain answer that no engine has sampled."""
        return cls([Turn(as_tokens([]), Completion.of(tokens, [0.0] * len(tokens), text, "stop"))])

    @property
    def completion(self) -> Completion:
        """The completion of the last turn."""
        return self.turns[-1].completion

    @property
    def text(self) -> str:
        """What the model wrote. In an episode, that is all turns with the results between them."""
        if self.interaction is None:
            return self.completion.text
        return "\n".join(message.get("sampled", message["content"]) for message in self.interaction.messages)

    @property
    def last_reply(self) -> str:
        """The text that verifiers read: the last turn's, with any start that was forced on it."""
        return (self.interaction.start_of_last_reply if self.interaction else "") + self.completion.text

    @property
    def finish_reason(self) -> str:
        """`length` if the last turn was cut off or the episode ran out of tokens, and otherwise `stop`."""
        return "length" if self.interaction and self.interaction.is_out_of_tokens else self.completion.finish_reason

    @property
    def token_array(self) -> np.ndarray:
        """(length,) the sampled tokens of all turns."""
        return joined([turn.completion.token_array for turn in self.turns])

    @property
    def logprob_array(self) -> np.ndarray:
        return joined([turn.completion.logprob_array for turn in self.turns])

    @property
    def length(self) -> int:
        """How many tokens were sampled, in all turns."""
        return sum([len(turn.completion.token_array) for turn in self.turns])  # A step asks this very often.

    # In what follows, the role None stands for the whole sample.

    @property
    def turn_roles(self) -> list[str]:
        return self.interaction.turn_roles if self.interaction else []

    def tokens_of(self, role: str | None) -> np.ndarray:
        """(length,) whether this role sampled each token."""
        if role is None:
            return np.ones(self.length, bool)
        is_own = [each == role for each in self.turn_roles]
        return np.repeat(is_own, [turn.completion.length for turn in self.turns])

    def reward_of(self, role: str | None) -> float | None:
        """Returns the role's reward, or None if it took no turn. A reward that is not split holds for all roles."""
        if role is None or self.score.reward is None:
            return self.score.reward
        return self.score.roles.get(role, self.score.reward) if role in self.turn_roles else None


@dataclass
class Group:
    """The samples of one prompt, whose rewards are compared with each other."""

    prompt: "Prompt"
    policy_step: int
    """The step of the newest weights when the group was asked for."""
    samples: list[Sample]
    sampling: Sampling
    """How the group was sampled. A callback may have changed the task's sampling since."""
    is_filtered: bool = False
    """Whether it is left out of training, since its rewards are all equal."""
    role: str | None = None
    """In a group that a user's estimator gets, the one role whose turns and rewards its samples hold."""

    @property
    def roles(self) -> Sequence[str | None]:
        """The roles that have taken turns. Each has its own baseline. Without rewards by role, it is [None]."""
        if not any(sample.score.roles for sample in self.samples):
            return [None]
        return sorted({role for sample in self.samples for role in sample.turn_roles})

    @property
    def has_equal_rewards(self) -> bool:
        """Whether no scored sample is better than another for any role, so that comparing them teaches nothing."""
        return all(map(self.has_equal_rewards_for, self.roles))

    def has_equal_rewards_for(self, role: str | None) -> bool:
        return len({sample.reward_of(role) for sample in self.samples} - {None}) < 2

    def began_at(self, sample: Sample) -> int:
        """Returns the step of the weights that sampled the sample's first token."""
        reported = sample.turns[0].completion.policy_step
        return self.policy_step if reported is None else reported


@dataclass(frozen=True, eq=False)
class Datum:
    """One sequence to train on. It is all that a learner sees: there is no prompt, completion or reward in it."""

    tokens: np.ndarray
    """(length,) integers: [5, 6, 7, 8, 9]. The last sampled token predicts nothing, so it is left out."""
    positions: np.ndarray
    """(targets,) indices of the tokens that predict something: [2, 3, 4]."""
    targets: np.ndarray
    """(targets,) what each of those predicts: [8, 9, 0]."""
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    """For the loss. Each is (targets,) or (targets, k), or () for one value that holds for every target:
    {"sampler_logprobs": [-0.7, -0.1, -0.2], "advantages": 0.5}."""
    episode: int = 0
    """Data with the same number are parts of one episode."""
    sampling_mask: np.ndarray | None = None
    """The ids kept at each target, as in `Alternatives`. It applies only if the inputs have `top_p` and `top_k`."""
    pictures: Pictures = field(default_factory=dict)
    """The pictures that its negative tokens stand for."""
    routing: np.ndarray | None = None
    """(length, blocks, experts per token): the experts that the sampler chose."""

    def __post_init__(self) -> None:
        if self.tokens.ndim != 1 or self.targets.ndim != 1 or not len(self.targets):
            raise ValueError("A Datum needs flat arrays of tokens and targets, with at least one target.")
        if self.positions.shape != self.targets.shape:
            raise ValueError(f"A Datum has {len(self.targets)} targets, and {len(self.positions)} positions for them.")
        for name, values in self.inputs.items():
            if values.shape[:1] not in ((), self.targets.shape):
                raise ValueError(
                    f"{name} has shape {values.shape}. Give one value for each of the {len(self.targets)} targets."
                )

    @classmethod
    def of(cls, prompt: Tokens, completion: Tokens, episode: int = 0, pictures: Pictures = NO_PICTURES) -> "Datum":
        """Returns the datum in which the completion's tokens are the targets."""
        targets = as_tokens(completion)
        tokens = np.concatenate([as_tokens(prompt), targets[:-1]])
        positions = np.arange(len(prompt) - 1, len(tokens), dtype=np.int32)
        return cls(tokens, positions, targets, episode=episode, pictures=pictures)

    def with_inputs(self, **inputs: Any) -> "Datum":
        """Returns a copy that also has these inputs. It shares its arrays with this one."""
        added = {name: np.asarray(values) for name, values in inputs.items()}
        return dataclasses.replace(self, inputs={**self.inputs, **added})

    def per_target(self, name: str) -> np.ndarray:
        """Returns an input with an entry for each target, also where it is held as one value."""
        values = self.inputs[name]
        return values if values.ndim else np.broadcast_to(values, self.targets.shape)


def pictures_of(holders: Iterable[Datum | Sample]) -> dict[str, Picture]:
    return {key: picture for holder in holders for key, picture in holder.pictures.items()}
