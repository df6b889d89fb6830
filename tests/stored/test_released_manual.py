"""A program that follows a released manual keeps working."""

import tarfile
from pathlib import Path

import pytest

from tests.manual import has_examples, run_examples

with tarfile.open(Path(__file__).parent / "fixtures" / "0.2.0" / "manual.tar.xz") as archive:
    PAGES = {each.name: archive.extractfile(each).read().decode() for each in archive if each.name.endswith(".md")}


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if has_examples(text)])
def test_its_examples_still_run(name, cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(PAGES[name], cli, tiny_model())
