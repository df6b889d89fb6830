"""`open-rl samples`"""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.analysis.search import Found, Query, SampleFile, Search, files_to_search
from open_rl.analysis.sides import split_step
from open_rl.cli.flags import describe_settings, refuse_unknown_options, take_options
from open_rl.data.settings import DEFAULT_TASK
from open_rl.errors import InputError
from open_rl.settings import Settings, setting
from open_rl.terminal.plain_text import on_one_line, plain

_USUAL_LIMIT = 20
_LONGEST_TEXT = 1200
_TOKEN_FIELDS = ("prompt_tokens", "completion_tokens", "logprobs", "advantages", "loss_mask", "turns")


@dataclass(frozen=True)
class Output(Settings):
    """What is printed"""

    limit: int | None = setting(
        None, f"The most samples to print. Unset, it is {_USUAL_LIMIT}, or with --json all.", minimum=1
    )
    full: bool = setting(False, "Do not shorten long texts.")
    json: bool = setting(False, "Print each sample as a line of JSON, with all that is stored but its tokens.")
    count: bool = setting(False, "Print only how many samples match.")

    def check(self) -> None:
        if self.count:
            self.refuse_unused(["limit", "full", "json"], "with --count")


def describe_options() -> str:
    about = "RUN is a run's folder, RUN@STEP, or a file from `open-rl eval --samples`.\n\n"
    return about + describe_settings([Query, Output])


def run(arguments: list[str]) -> None:
    arguments, output = take_options(arguments, Output)
    names, query = take_options(arguments, Query)
    refuse_unknown_options(names, Query)
    if len(names) != 1:
        raise InputError("samples takes one run's output_dir, and then options such as --text WORDS. See --help.")
    path, step = split_step(names[0])
    if step is not None:
        if query.step is not None:
            raise InputError(f"{names[0]} names a step already. Remove --step.")
        query = dataclasses.replace(query, step=str(step))

    files = files_to_search(path, query)
    search = Search(files, query)
    matches = iter(search)
    if output.count:
        count = sum(1 for _ in matches)
        print(count)
    else:
        count = 0
        limit = output.limit or (None if output.json else _USUAL_LIMIT)
        for found in itertools.islice(matches, limit):
            count += 1
            print(_as_json(found) if output.json else _as_text(found, query, output.full))
    has_more = next(matches, None) is not None
    sys.stdout.flush()
    for remark in _remarks(search, files, query, count, has_more):
        print(on_one_line(remark), file=sys.stderr)


def _remarks(search: Search, files: list[SampleFile], query: Query, count: int, has_more: bool) -> Iterator[str]:
    if has_more:
        yield f"More than {count:,} match. Raise --limit, or choose later steps with --step."
    else:
        yield f"{count:,} of {search.searched:,} samples match."
        if query.task is not None and query.task not in search.tasks:
            yield f"None is of the task {query.task}. Their tasks are: {', '.join(sorted(search.tasks))}."
    if (query.correct or query.wrong) and search.without_correctness:
        yield f"{search.without_correctness:,} do not say whether they are correct. Search those by their reward."
    if any(file.is_excerpt for file in files):
        yield "Of training, only a few groups of some steps are stored. With save_traces, a run stores all."


def _as_json(found: Found) -> str:
    file = found.file
    place = {"step": file.step, "origin": file.origin, "file": str(file.path), "line": found.line_number}
    return json.dumps(place | {name: value for name, value in found.line.items() if name not in _TOKEN_FIELDS})


def _as_text(found: Found, query: Query, is_full: bool) -> str:
    sample = found.sample
    texts = [
        ("prompt", sample.prompt, query.prompt or query.text),
        ("truth", "" if sample.ground_truth is None else str(sample.ground_truth), None),
        *((label, text, query.completion or query.text) for label, text in _turns(found)),
        ("failure", sample.failure, None),
    ]
    lines = [on_one_line(_heading(found))]
    for label, text, pattern in texts:
        if text:
            match = query.find(pattern, text) if pattern else None
            shown = text if is_full else _shortened(text, match.start() if match else None)
            # Every line has a margin, so that no text can pass for a heading.
            for number, line in enumerate(plain(shown).split("\n")):
                lines.append(f"{'' if number else label:>12} | {line}".rstrip())
    return "\n".join(lines) + "\n"


def _turns(found: Found) -> list[tuple[str, str]]:
    """Returns each text with its label. An episode's are apart, so that no tool's result passes for the model's."""
    turns = []
    for message in found.line.get("conversation") or []:
        label = "model" if "sampled" in message else "tool" if message.get("role") == "tool" else "user"
        turns.append((label, str(message.get("sampled", message.get("content")) or "(empty)")))
    return turns or [("completion", found.sample.completion or "(empty)")]


def _heading(found: Found) -> str:
    sample, file = found.sample, found.file
    parts = [f"line {found.line_number}" if file.step is None else f"step {file.step}, {file.origin}"]
    if sample.task != DEFAULT_TASK:
        parts.append(f"task {sample.task}")
    if sample.row is not None:
        parts.append(f"row {sample.row}")
    if sample.reward is None:
        parts.append("unscored")
    else:
        terms = ", ".join(f"{name} {share:g}" for name, share in sample.terms.items())
        parts.append(f"reward {sample.reward:g}" + (f" ({terms})" if len(sample.terms) > 1 else ""))
        if sample.correct is not None:
            parts.append("correct" if sample.correct else "wrong")
    if sample.is_cut_off:
        parts.append("cut off")
    if sample.is_malformed:
        parts.append("malformed")
    return ", ".join(parts)


def _shortened(text: str, match_start: int | None) -> str:
    """Keeps a long text's start and end, and what is around the match."""
    piece = _LONGEST_TEXT // 3
    if len(text) <= _LONGEST_TEXT + piece:
        return text
    kept = [(0, piece), (len(text) - piece, len(text))]
    if match_start is not None:
        kept.append((max(0, match_start - piece // 2), match_start + piece // 2))
    shown = ""
    position = 0
    for start, end in sorted(kept):
        if start > position:
            shown += f"\n[{start - position:,} characters left out]\n"
        shown += text[max(start, position) : end]
        position = max(position, end)
    return shown
