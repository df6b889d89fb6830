"""`open-rl report`"""

from pathlib import Path

from open_rl.errors import InputError
from open_rl.report import write_report


def describe_options() -> str:
    return "The page is written into the first folder. Several runs are overlaid, with the settings that differ."


def run(arguments: list[str]) -> None:
    if not arguments or any(argument.startswith("--") for argument in arguments):
        raise InputError("report takes the output_dir of one run or several, and no options.")
    print(write_report([Path(argument).expanduser() for argument in arguments]))
