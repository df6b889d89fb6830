"""Writes docs/report.png from the report of a quickstart.

python scripts/photograph_report.py runs/quickstart/report.html
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1100, "height": 425})
    page.goto(Path(sys.argv[1]).resolve().as_uri(), wait_until="networkidle")
    page.screenshot(path=PICTURE)
