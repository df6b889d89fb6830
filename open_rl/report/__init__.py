"""A run's page: one HTML file that holds its data and its charting library, so it opens offline."""

import html
import importlib.resources
import json
import re
from pathlib import Path

from open_rl.files import write_file
from open_rl.report.content import page_content
from open_rl.report.state import State


def write_report(folders: list[Path], path: Path, state: State | None = None) -> None:
    """Writes the page of one run, or of several overlaid.

    A run that writes its own page gives its `state`, which its folder shows only later.
    """
    content = page_content(folders, state)
    here = importlib.resources.files(__name__)
    names = [run["name"] for run in content["runs"]]
    parts = {
        "TITLE": html.escape(", ".join(names) if len(names) <= 3 else f"{len(names)} runs"),
        # Without a `<`, no sample can close the script element. The page shows text only through `textContent`.
        "DATA": json.dumps(content, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        "PLOTLY": (importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    }
    for name in ("page.css", "page.js", "samples.js", "charts.js"):
        parts[name] = (here / name).read_text(encoding="utf-8")
    template = (here / "page.html").read_text(encoding="utf-8")
    page = re.sub("@@(.+?)@@", lambda placeholder: parts[placeholder[1]], template)
    write_file(path, page.encode(errors="replace"))  # A folder's name need not be valid Unicode.
