"""A run's record: which run a folder or a checkpoint belongs to, what it was made of, and what changed on the way."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from open_rl.files import write_file
from open_rl.stored import migrations
from open_rl.stored.forms import FORMAT_VERSION, RecordForm


class Content(NamedTuple):
    """An input that is known by what is in it, so that its files may move."""

    fingerprint: str
    description: str
    raw_rows: str | None = None
    """For data, a digest of the rows as they are saved. The fingerprint is of the prompts that are read from them."""


UNSET = Content("", "unset")


@dataclass
class Identity:
    """All that a run is made of."""

    contents: dict[str, Content]
    """Mostly by the setting that names the input."""
    settings: dict[str, Any]
    """Every setting, resolved."""
    implied: list[str]
    """Those of the settings whose values the machine chose."""
    defaults: dict[str, Any]
    """The default of each setting that was not given. The run keeps it when a later release has another."""
    reader: str
    """Differs between two versions of our code that could read the same rows otherwise."""
    release: str


class RecordedChange(NamedTuple):
    """A change that took effect after `step`."""

    step: int
    name: str
    was: str
    now: str


@dataclass
class RunRecord:
    run_id: str
    identity: Identity
    """As of the latest start."""
    output_dir: str = ""
    checkpoint_dir: str = ""
    started_from: str | None = None
    """Its `resume_from_checkpoint`."""
    planned_steps: int | None = None
    finished_at: int | None = None
    tracking_id: str = ""
    """Its run in W&B, once it has one."""
    uploaded: list[str] = field(default_factory=list)
    """The hub's hash of each weight file that it has put there."""
    changes: list[RecordedChange] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "RunRecord":
        """Raises OSError or ValueError for a damaged file, and `NewerFormat` for one from a later release."""
        try:
            return _from_form(migrations.record(json.loads(path.read_bytes()), path))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"not a run's record: {error}") from error

    def write(self, path: Path) -> None:
        write_file(path, json.dumps(_to_form(self), indent=2) + "\n")


def _to_form(record: RunRecord) -> RecordForm:
    identity = record.identity
    return {
        "format_version": FORMAT_VERSION,
        "release": identity.release,
        "run_id": record.run_id,
        "output_dir": record.output_dir,
        "checkpoint_dir": record.checkpoint_dir,
        "started_from": record.started_from,
        "planned_steps": record.planned_steps,
        "finished_at": record.finished_at,
        "tracking_id": record.tracking_id,
        "uploaded": record.uploaded,
        "changes": [{"step": step, "name": name, "was": was, "now": now} for step, name, was, now in record.changes],
        "identity": {
            name: {"fingerprint": content.fingerprint, "description": content.description, "raw_rows": content.raw_rows}
            for name, content in identity.contents.items()
        },
        "reader": identity.reader,
        "settings": identity.settings,
        "implied": identity.implied,
        "defaults": identity.defaults,
    }


def _from_form(form: RecordForm) -> RunRecord:
    contents = {}
    for name, entry in form["identity"].items():
        contents[name] = Content(entry["fingerprint"], entry["description"], entry["raw_rows"])
    return RunRecord(
        run_id=form["run_id"],
        identity=Identity(
            contents=contents,
            settings=form["settings"],
            implied=form["implied"],
            defaults=form["defaults"],
            reader=form["reader"],
            release=form["release"],
        ),
        output_dir=form["output_dir"],
        checkpoint_dir=form["checkpoint_dir"],
        started_from=form["started_from"],
        planned_steps=form["planned_steps"],
        finished_at=form["finished_at"],
        tracking_id=form["tracking_id"],
        uploaded=form["uploaded"],
        changes=[RecordedChange(each["step"], each["name"], each["was"], each["now"]) for each in form["changes"]],
    )
