import json

import pytest

from tests.support import metrics_of


def wandb_history(file):
    from wandb.proto import wandb_internal_pb2

    content, position, pending, rows = file.read_bytes(), 7, b"", []
    while position + 7 <= len(content):  # LevelDB's log format: chunks with a 7-byte header, in blocks of 32 KiB.
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        pending, position = pending + content[position + 7 : position + 7 + length], position + 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
        if kind not in (1, 4):
            continue
        record, pending = wandb_internal_pb2.Record.FromString(pending), b""
        if record.HasField("history"):
            rows.append(
                {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            )
    return rows


def test_wandb_gets_one_run_across_restarts_with_a_table_of_samples(fit, tmp_path):
    for steps in (2, 3):
        folder = fit(with_tracking=True, output_dir=tmp_path / "run", num_training_steps=steps).output_dir
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    logged = [(row["_step"], row["scores"]) for file in files for row in wandb_history(file)]
    assert logged == [(row["step"], row["scores"]) for row in metrics_of(folder)]
    table = json.loads(next(folder.glob("wandb/offline-run-*/files/media/table/*.json")).read_text())
    assert table["columns"] == ["step", "prompt", "completion", "reward"] and len(table["data"]) == 8


@pytest.mark.parametrize("failing", ["wandb.init", "wandb.Run.log"])
def test_a_failure_of_wandb_does_not_stop_training(fit, monkeypatch, caplog, failing):
    monkeypatch.setattr(failing, lambda *_, **__: 1 / 0)
    assert fit(with_tracking=True).metrics["step"] == 3
    assert caplog.text.count("Weights & Biases failed (") == 1
