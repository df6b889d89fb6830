"""What a start does once, and need not do again."""

import threading

import numpy as np
import pyarrow as pa
import pytest

from open_rl.demonstrations import pieces
from open_rl.demonstrations.encoding import DemonstrationEncoder
from tests.supervised.support import ROWS


def test_a_cached_start_parses_no_source(train, monkeypatch):
    rows = [*ROWS["sft"], {"prompt": "No answer"}]
    train("sft", rows, holdout_share=0.3)
    monkeypatch.setattr("open_rl.data.sources.read_file", lambda *_: pytest.fail("The source was parsed again."))
    assert "eval/loss" in train("sft", rows, holdout_share=0.3).metrics


def test_tokenising_that_is_cut_short_keeps_its_finished_pieces(show, cli, file_of, talker_model, monkeypatch):
    def counted(self, demonstration):
        encoded.append(demonstration)
        if len(encoded) == 5:
            raise KeyboardInterrupt
        return encode(self, demonstration)

    rows = [{"text": f"Piece {number}"} for number in range(7)]
    encode, encoded = DemonstrationEncoder.encode, []
    monkeypatch.setattr(DemonstrationEncoder, "encode", counted)
    monkeypatch.setattr(pieces, "PIECE_ROWS", 2)
    assert cli("data", file_of(rows), "--objective", "sft", "--model_name_or_path", talker_model)[0]
    shown, _ = show(rows)
    assert [row["sequences"][0]["text"][1]["trained"] for row in shown] == [f"iece {n}<|im_end|>" for n in range(7)]
    assert len(encoded) == 5 + 3


def test_two_starts_share_the_pieces(monkeypatch, tmp_path):
    def entries_of(piece):
        both_are_working.wait(timeout=20)
        return [(int(row),) for row in piece]

    def start():
        table = pieces.cached_in_pieces(str(tmp_path), pa.schema({"row": pa.int64()}), np.arange(4), entries_of)
        found.append(table["row"].to_pylist())

    monkeypatch.setattr(pieces, "PIECE_ROWS", 2)
    both_are_working, found = threading.Barrier(2), []
    other = threading.Thread(target=start)
    other.start()
    start()
    other.join()
    assert found == [[0, 1, 2, 3]] * 2
