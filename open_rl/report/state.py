"""How far a run has got, and what it has warned of."""

from typing import Any, Literal

from open_rl.files import read_jsonl
from open_rl.stored.folder import RunFolder
from open_rl.stored.record import RunRecord

State = Literal["running", "finished", "stopped", "failed", "unfinished", "unknown"]

_IN_THE_LOG = " WARNING open_rl.callbacks.health: "


def state_of(folder: RunFolder, record: RunRecord | None) -> State:
    """Returns a run's state by its folder, in which a stop, a failure and a kill all look unfinished."""
    if record is None:
        return "unknown"
    if record.finished_at is not None:
        return "finished"
    return "running" if folder.is_live() else "unfinished"


def warnings_of(folder: RunFolder, record: RunRecord | None) -> list[dict[str, Any]]:
    """Returns the health warnings. Releases up to 0.2.0 only logged them, without their steps."""
    if folder.warnings.exists():
        return [{"step": row.get("step"), "text": str(row.get("text"))} for row in read_jsonl(folder.warnings)]
    if not (record and record.identity.release in ("0.1.0", "0.2.0") and folder.log.is_file()):
        return []
    with folder.log.open(encoding="utf-8", errors="replace") as log:
        texts = [line.partition(_IN_THE_LOG)[2].strip() for line in log if _IN_THE_LOG in line]
    return [{"step": None, "text": text} for text in dict.fromkeys(texts)]
