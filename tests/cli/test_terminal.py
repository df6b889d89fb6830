import logging
import os
import pty
import subprocess

from open_rl.support import display
from tests.support import OPEN_RL, as_flags, wait_until


def test_a_terminal_gets_a_live_display_and_no_librarys_noise(base_settings, tmp_path):
    ours, theirs = pty.openpty()
    command = [*OPEN_RL, "train", *as_flags(base_settings), "--output_dir", tmp_path / "run"]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "160"}
    )
    os.close(theirs)
    screen = b""
    try:
        while chunk := os.read(ours, 2**16):
            screen += chunk
    except OSError:  # How Linux says that the other end has closed.
        os.close(ours)
    text = screen.decode()
    assert process.wait() == 0 and "\x1b[2K" in text and "Training" in text and "The model is in" in text
    assert not [noise for noise in ("olmo_core", "transformer_engine", "it/s") if noise in text]
    log = (tmp_path / "run" / "train.log").read_text()
    assert "olmo_core.train.trainer" in log and "step 3/3  reward" in log


def test_elsewhere_a_long_wait_gets_plain_lines(monkeypatch, caplog):
    monkeypatch.setattr(display, "_PLAIN_REPORT_SECONDS", 0.05)
    with caplog.at_level(logging.INFO), display.reporting(), display.Task("Tokenising", 2000) as task:
        task.advance(1500)
        wait_until(lambda: "Tokenising: 1,500 of 2,000" in caplog.text, seconds=20)
