"""Words a comparison for the terminal."""

import textwrap
from statistics import fmean

from open_rl.analysis.comparison import Comparison
from open_rl.analysis.intervals import Difference
from open_rl.analysis.pairing import PairedPrompt
from open_rl.terminal.plain_text import on_one_line

_WIDTH = 110
_PROMPT_WIDTH = 80


def describe(comparison: Comparison, most_prompts: int) -> str:
    """Shows at most `most_prompts` of the won prompts, and as many of the lost."""
    verdict = textwrap.fill(f"{_verdict(comparison)} {_what_it_covers(comparison)}", _WIDTH)
    blocks = [
        _sides(comparison),
        _table(comparison),
        verdict,
        _listing("won", comparison.won, most_prompts),
        _listing("lost", comparison.lost, most_prompts),
    ]
    return "\n\n".join(blocks)


def _sides(comparison: Comparison) -> str:
    lines = []
    sides = comparison.a, comparison.b
    for letter, side, count in zip("ab", sides, comparison.pairing.sample_counts, strict=True):
        names = on_one_line(", ".join(each.name for each in side))
        seeds = f"{len(side)} seeds, each with " if len(side) > 1 else ""
        for_a_prompt = f"{round(count / len(side) / comparison.correct.prompts, 1):g}"
        lines.append(f"{letter}: {names} ({seeds}{for_a_prompt} sample{'' if for_a_prompt == '1' else 's'} a prompt)")
    return "\n".join(lines)


def _table(comparison: Comparison) -> str:
    rows = [["", "prompts", "a", "b", "b - a", "95% interval"], _share_row("correct", comparison.correct)]
    for kind, by_name in comparison.parts.items():
        for name, found in by_name.items():
            if found.prompts < comparison.correct.prompts or len(by_name) > 1:
                rows.append(_share_row(f"  {kind} {on_one_line(name)}", found))
    found = comparison.reward
    means = [f"{found.a:.4g}", f"{found.b:.4g}", f"{found.difference:+.3g}"]
    rows.append(["reward", f"{found.prompts:,}", *means, f"{found.low:+.3g} to {found.high:+.3g}"])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *numbers in rows:
        lines.append("   ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]))
    return "\n".join(lines)


def _share_row(name: str, found: Difference) -> list[str]:
    return [name, f"{found.prompts:,}", f"{found.a:.1%}", f"{found.b:.1%}", _points(found.difference), _range(found)]


def _points(share: float) -> str:
    return f"{100 * round(share, 12) + 0.0:+.1f}"  # Adding 0.0 turns -0.0 into 0.0.


def _range(found: Difference) -> str:
    return f"{_points(found.low)} to {_points(found.high)}"


def _verdict(comparison: Comparison) -> str:
    found = comparison.correct
    if found.is_clear:
        return f"b is {comparison.verdict}: {_points(found.difference)} points correct ({_range(found)})."
    if found.a == found.b == 0 and comparison.reward.mean_square:
        text = "No sample is correct on either side, so go by the reward."
    elif comparison.verdict == "same":
        text = f"They are within a point of each other in the share correct ({_range(found)})."
    elif comparison.verdict == "too_few_prompts":
        text = (
            f"This eval is too small to tell which is better ({_range(found)} points). To show a difference of "
            f"{100 * comparison.wanted:.1f} points 4 times out of 5, it needs about {comparison.prompts_needed:,} "
            f"prompts, and has {found.prompts:,}."
        )
    else:
        text = (
            f"There are too few seeds to tell which is better ({_range(found)} points). They differ so much that "
            f"more prompts alone would not do. With many seeds, showing a difference of {100 * comparison.wanted:.1f} "
            f"points needs about {comparison.prompts_needed:,} prompts."
        )
    if comparison.reward.is_clear:
        text += f" The reward is clearly {'higher' if comparison.reward.difference > 0 else 'lower'} in b."
    return text


def _what_it_covers(comparison: Comparison) -> str:
    seeded = [letter for letter, side in zip("ab", (comparison.a, comparison.b), strict=True) if len(side) > 1]
    if not seeded:
        return "The interval covers the choice of prompts and the sampling, and not other seeds of training."
    return f"The interval covers the choice of prompts, the sampling, and the seeds of {' and '.join(seeded)}."


def _listing(outcome: str, prompts: list[PairedPrompt], most: int) -> str:
    lines = [f"b {outcome} {len(prompts):,} prompt{'' if len(prompts) == 1 else 's'}"]
    for prompt in prompts[:most]:
        a, b = prompt.means()
        # A prompt's end is its question. Its start may be the same instructions in every row.
        text = on_one_line(prompt.first.prompt)
        shown = text if len(text) <= _PROMPT_WIDTH else f"...{text[3 - _PROMPT_WIDTH :]}"
        row = "" if prompt.first.row is None else f"row {prompt.first.row}: "
        lines.append(f"  {fmean(a):4.0%} -> {fmean(b):4.0%}   {row}{shown}")
    if 0 < most < len(prompts):
        lines.append(f"  and {len(prompts) - most:,} more")
    return "\n".join(lines)
