"""How long the page of a very long run takes to write, and to open in Chromium.

python -m benchmarks.report_page runs/quickstart

The given run is stretched to 10,000 steps: its metrics are repeated with noise, and its answers are made long.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from open_rl.files import read_jsonl, write_jsonl
from open_rl.report import write_report
from open_rl.stored.folder import RunFolder, numbered
from tests.report.browser import Browser

STEPS = 10_000
EVAL_EVERY = 100
SAMPLES_EVERY = 50
ANSWER_CHARACTERS = 4000
EVAL_PROMPTS = 1000
OPENINGS = 5


def lengthened(line: dict) -> dict:
    text = f"{line['completion']} " * (ANSWER_CHARACTERS // (len(line["completion"]) + 1))
    return line | {"completion": text, "completion_tokens": list(range(len(text) // 4))}


def stretch(source: RunFolder, target: RunFolder) -> None:
    noise = random.Random(0)
    rows = read_jsonl(source.metrics)
    stretched = []
    for step in range(1, STEPS + 1):
        has_eval = step % EVAL_EVERY == 0
        row = rows[-1] if has_eval else noise.choice(rows[1:])
        kept = {name: value for name, value in row.items() if value and (has_eval or not name.startswith("eval/"))}
        stretched.append({name: value * noise.uniform(0.9, 1) for name, value in kept.items()} | {"step": step})
    write_jsonl(target.metrics, [rows[0], *stretched])
    shutil.copy(source.record, target.record)

    evals = list(numbered(source.evals).values())
    for step, path in ((0, evals[0]), (STEPS, evals[-1])):  # The page reads no others.
        lines = read_jsonl(path)
        prompts = [{"row": row, "messages": [{"role": "user", "content": str(row)}]} for row in range(EVAL_PROMPTS)]
        many = (lengthened(lines[prompt["row"] % len(lines)]) | prompt for prompt in prompts)
        write_jsonl(target.evals / f"step{step}.jsonl", many)
    samples = [lengthened(line) for line in read_jsonl(numbered(source.samples)[1])] * 4
    for step in range(SAMPLES_EVERY, STEPS + 1, SAMPLES_EVERY):
        write_jsonl(target.samples / f"step{step}.jsonl", samples)


def measure(folder: RunFolder) -> None:
    for label in ("first write", "later write"):
        started = time.perf_counter()
        write_report([folder.path], folder.report)
        print(f"{label}: {time.perf_counter() - started:.2f} s, {folder.report.stat().st_size / 1e6:.1f} MB")
    browser = Browser()
    browser.start()
    seconds = []
    text_seconds = []
    for _ in range(OPENINGS):
        page = browser.open(folder.report)
        # The page's clock starts with its loading. After two frames, all charts are on the screen.
        painted = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        seconds.append(page.evaluate(f"{painted}.then(() => performance.now() / 1000)"))
        text_seconds.append(page.evaluate("performance.getEntriesByName('text drawn')[0].startTime / 1000"))
        charts = page.locator(".js-plotly-plot").count()
        assert browser.close_pages() == []
    browser.close()
    print(f"all text: median {statistics.median(text_seconds):.2f} s")
    print(f"opening, with {charts} charts: median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A finished run with an eval at step 0.")
    with tempfile.TemporaryDirectory() as place:
        stretch(RunFolder(parser.parse_args().run), RunFolder(Path(place)))
        measure(RunFolder(Path(place)))
