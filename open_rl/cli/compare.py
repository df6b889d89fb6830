"""`open-rl compare`"""

import json
import sys
from dataclasses import dataclass

from open_rl.analysis.comparison import compare
from open_rl.analysis.comparison_text import describe
from open_rl.analysis.sides import Side, given_side, sides_among
from open_rl.cli.flags import describe_settings, refuse_unknown_options, take_options
from open_rl.errors import InputError
from open_rl.settings import Settings, setting
from open_rl.terminal.plain_text import on_one_line


@dataclass(frozen=True)
class Options(Settings):
    """Options"""

    vs: list[str] = setting([], "The runs of side b, one for each seed. The runs before this flag are side a.")
    json: bool = setting(False, "Print JSON, with every prompt that was won or lost.")
    show: int = setting(5, "How many won prompts to list, and how many lost ones.", minimum=0)


def describe_options() -> str:
    return (
        "Each of A and B is a run's folder (its last eval), RUN@STEP, or a file from `open-rl eval --samples`.\n"
        "One run alone compares its first eval with its last. Among more than two, runs that differ only in their\n"
        "seed are one side, and each side is compared with the first.\n\n" + describe_settings([Options])
    )


def run(arguments: list[str]) -> None:
    names, options = take_options(arguments, Options)
    refuse_unknown_options(names, Options)
    if not names or ("--vs" in arguments and not options.vs):
        raise InputError("compare takes a run's output_dir, or several runs, RUN@STEPs or files. See --help.")
    sides: list[Side] = [given_side(names), given_side(options.vs)] if options.vs else sides_among(names)
    comparisons = [compare(sides[0], side) for side in sides[1:]]

    if options.json:
        found = [comparison.as_json() for comparison in comparisons]
        print(json.dumps(found[0] if len(found) == 1 else {"comparisons": found}, indent=2))
    else:
        print("\n\n\n".join(describe(comparison, options.show) for comparison in comparisons))
    sys.stdout.flush()  # The warnings come last, where they are seen.
    for warning in dict.fromkeys(warning for comparison in comparisons for warning in comparison.warnings):
        print(f"warning: {on_one_line(warning)}", file=sys.stderr)
