"""Runs' folders whose numbers are chosen, so that what their pages must say is known."""

from open_rl.files import write_jsonl
from open_rl.report import write_report
from open_rl.report.content import page_content
from open_rl.stored.record import Content, Identity, RecordedChange, RunRecord

DEFAULTS = {"hold_out_eval": True, "seed": 1, "learning_rate": 1e-6, "stop_strings": None, "save_traces": False}


def answer(row, correct, text="", cut=False, tokens=10, **fields):
    """A line of an eval."""
    return {
        "task": "default",
        "dataset": "eval.jsonl",
        "row": row,
        "messages": [{"role": "user", "content": f"Question {row}"}],
        "ground_truth": "7",
        "completion": text,
        "completion_tokens": [1] * tokens,
        "reward": float(correct),
        "correct": bool(correct),
        "has_verdict": True,
        "malformed": False,
        "finish_reason": "length" if cut else "stop",
        **fields,
    }


def write_run(folder, metrics=(), evals=(), samples=(), planned=None, is_finished=True, changes=(), **settings):
    """`evals` and `samples` have lines by step."""
    write_jsonl(folder / "metrics.jsonl", metrics)
    for name, by_step in (("evals", evals), ("samples", samples)):
        for step, lines in dict(by_step).items():
            write_jsonl(folder / name / f"step{step}.jsonl", lines)
    contents = {"dataset_mixer_list": Content("a", ""), "dataset_mixer_eval_list": Content("b", "")}
    defaults = {name: value for name, value in DEFAULTS.items() if name not in settings}
    identity = Identity(contents, DEFAULTS | settings, implied=[], defaults=defaults, reader="", release="0.3.0")
    steps = max((row["step"] for row in metrics), default=0)
    record = RunRecord("id", identity, planned_steps=planned or steps, finished_at=steps if is_finished else None)
    record.changes = [RecordedChange(*change) for change in changes]
    record.write(folder / "run.json")
    return folder


def summary_of(folder):
    return page_content([folder])["runs"][0]["summary"]


def page_of(*folders):
    path = folders[0] / "page.html"
    write_report(list(folders), path)
    return path
