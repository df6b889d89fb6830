"""`open-rl report`"""

from pathlib import Path

from open_rl.cli.flags import split_flags
from open_rl.errors import InputError
from open_rl.files import check_path
from open_rl.report import write_report
from open_rl.stored.folder import RunFolder, check_writable


def describe_options() -> str:
    return (
        "Several runs are overlaid, with the settings that differ.\n\n"
        "  --output FILE.html\n      Unset, it is the run's report.html, or comparison.html in the first of several."
    )


def run(arguments: list[str]) -> None:
    names, flags = split_flags(arguments)
    for name, words in flags:
        if name != "output" or not words:
            raise InputError("report takes the output_dir of one run or several, and optionally --output FILE.html.")
        names += words[1:]
    if not names:
        raise InputError("report needs the output_dir of one run or several.")

    by_place: dict[Path, Path] = {}  # A run that is named twice is shown once.
    for name in names:
        check_path(name, "RUN_DIR")
        by_place.setdefault(Path(name).expanduser().resolve(), Path(name).expanduser())
    folders = list(by_place.values())

    if flags:
        path = _output(flags[-1][1][0])
    else:
        path = RunFolder(folders[0]).report if len(folders) == 1 else folders[0] / "comparison.html"
    if folders[0].is_dir():
        check_writable(path.parent, "place with --output")
    write_report(folders, path)
    print(path)


def _output(name: str) -> Path:
    check_path(name, "--output")
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--output must name a file that ends in .html, but is {name}.")
    return path
