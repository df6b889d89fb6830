"""`open-rl score`"""

import json
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from open_rl.cli.flags import describe_settings, parse_settings
from open_rl.config import PARTS, Config, load_config
from open_rl.config.notices import tell_of_left_out, with_verls_verifier
from open_rl.data.cells import column_key
from open_rl.data.columns import Example, TrainerState, read_example
from open_rl.data.guesses import refuse_guesses, refuse_media
from open_rl.data.settings import DEFAULT_TASK
from open_rl.errors import InputError
from open_rl.files import check_path
from open_rl.rewards.settings import NO_REWARD

if TYPE_CHECKING:
    from open_rl.processes.event_loop import EventLoop
    from open_rl.rewards.scorer import Scorer
    from open_rl.types import Score

_ROWS_AHEAD = 256


class _Row(NamedTuple):
    place: str
    """Its file and line, for messages."""
    cells: dict[str, Any]
    example: Example
    completion: str


def describe_options() -> str:
    return "--verifier wins over what the rows name.\n\n" + describe_settings([PARTS["reward"]])


def run(arguments: list[str]) -> None:
    files, settings = parse_settings(arguments)
    for file in files:
        check_path(file, "The file to score")
    if len(files) != 1 or not Path(files[0]).expanduser().is_file():
        raise InputError(
            f"score takes one file of rows with completion and ground_truth, but got {' '.join(files) or 'none'}."
        )
    config = load_config(None, settings)
    if config.run.tasks:
        raise InputError("score takes one task's rewards. Give them as flat settings, in place of tasks.")
    path = Path(files[0]).expanduser()
    config.reward.refuse_unused(["non_stop_penalty", "overlong_buffer_length"], "here, where samples have no tokens")

    from open_rl.cli.score_proofs import BAD_ROW
    from open_rl.processes.event_loop import EventLoop
    from open_rl.rewards.scorer import Scorer
    from open_rl.rewards.selection import VerifierChoice
    from open_rl.rewards.verifiers import JUDGED
    from open_rl.terminal.display import reporting

    first = None
    traits: Counter[str] = Counter()
    for row in _rows(path, config):
        first = first or row.example
        traits.update(row.example.traits)
    if first is None:
        raise InputError(f"{path} has no rows. Give a file that holds completions.")
    if config.reward.reward_fn:  # Only a function reads the prompt.
        refuse_guesses(traits, str(path))
    config = with_verls_verifier(config, DEFAULT_TASK, traits)
    choice = VerifierChoice(config.reward)
    for row in _rows(path, config):
        choice.check(row.example, row.place)
    if choice.used.intersection(JUDGED) and config.reward.llm_judge_sees_images:
        refuse_media(traits, str(path), config.data, are_played=True)  # A bare name may be a container's.
    if not config.reward.gives_a_reward:
        raise InputError(NO_REWARD)
    with reporting(), closing(Scorer(config.reward, choice, first)) as scorer, closing(EventLoop("score")) as loop:
        tell_of_left_out(config)
        scores = _score_and_print(path, config, scorer, loop)
        if error := scorer.failures.too_many([score for score in scores if score.failure != BAD_ROW]):
            raise error


def _score_and_print(path: Path, config: Config, scorer: "Scorer", loop: "EventLoop") -> list["Score"]:
    """Scores many rows at a time, and prints them in the file's order."""
    from open_rl.cli.score_proofs import prove_rows
    from open_rl.rewards.failure_reward import give_failure_rewards

    left_out = {}
    if scorer.prover:
        left_out = prove_rows(((row.place, row.example) for row in _rows(path, config)), scorer.prover, loop)
    pending: deque[tuple[dict[str, Any], Future]] = deque()
    scores: list[Score] = []
    unprinted: list[tuple[dict[str, Any], Score]] = []

    def take_oldest() -> None:
        cells, result = pending.popleft()
        (score,) = result.result()
        scores.append(score)
        # A failure's reward goes by the lowest in the file, so the rows from there on wait for the end.
        if unprinted or score.blame == "model":
            unprinted.append((cells, score))
        else:
            _print(cells, score)

    for number, row in enumerate(_rows(path, config)):
        row.example.trainer_state = TrainerState(max_steps=config.run.num_training_steps or 1)
        if number in left_out:
            result: Future = Future()
            result.set_result([left_out[number]])
        else:
            result = loop.run(scorer.score_texts(row.example, [row.completion]))
        pending.append((row.cells, result))
        if len(pending) > _ROWS_AHEAD:
            take_oldest()
    while pending:
        take_oldest()
    give_failure_rewards([scores], config.reward)
    for cells, score in unprinted:
        _print(cells, score)
    return scores


def _print(row: dict[str, Any], score: "Score") -> None:
    failure = {"failure": score.failure, "blame": score.blame} if score.failure else {}
    print(json.dumps({**row, "reward": score.reward, **failure, **score.metrics, **score.extras}, default=str))


def _rows(path: Path, config: Config) -> Iterator[_Row]:
    from open_rl.data.files import check_depth, read_file

    for place, row in read_file(path, {"completion", "ground_truth"}):
        check_depth(row, place)
        text = next((value for name, value in row.items() if column_key(name) == "completion"), None)
        if isinstance(text, list) and text and isinstance(text[-1], dict):
            text = text[-1].get("content")
        if text is None or isinstance(text, list | dict):
            raise InputError(f"{place} has no text under completion. Its columns: {', '.join(row)}.")
        example = read_example(row, place, config.data)
        if config.reward.verifier or ("prompt_tokens" in row and "verifier" not in row):
            example.verifier = None  # In a run's own eval files, `dataset` is the source and no verifier.
        yield _Row(place, row, example, str(text))
