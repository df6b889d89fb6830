"""Each of the user's files gets the `helpers.py` beside it, or the run is refused."""

import asyncio
import contextlib
import importlib
import sys

import pytest

from open_rl.config import load_config
from open_rl.environments.settings import EpisodeSettings
from open_rl.environments.toolbox import Toolbox
from open_rl.errors import InputError
from open_rl.files import lookup
from open_rl.files.code import with_imported_files
from open_rl.files.lookup import load_object
from open_rl.rewards.loaded import RewardRecipe
from open_rl.run.planning import make_plan

EARLY = 'from helpers import FOLDER\ndef tell():\n "Tells."\n return FOLDER'
LATE = 'def tell():\n "Tells."\n return read()\ndef read():\n import between\n return between.FOLDER\ndef other(): ...'


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(lookup, "_imported", {})
    for name in "ab":
        (tmp_path / name).mkdir()
        sources = {"early": EARLY, "late": LATE, "between": "from helpers import *", "helpers": f"FOLDER = {name!r}"}
        for module, source in sources.items():
            (tmp_path / name / f"{module}.py").write_text(source)
    yield
    for module in ("helpers", "between"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("file", ["early", "late"])
def test_a_worker_gives_a_file_its_own_whatever_the_trainer_has_loaded(file):
    assert [load_object(f"{folder}/early.py:tell", "loss_fn")() for folder in "ab"] == ["a", "b"]
    with contextlib.closing(Toolbox(EpisodeSettings(tools=[f"a/{file}.py:tell"]))) as toolbox:
        assert asyncio.run(toolbox.call("tell", {}, 0)).text == "a"


def test_a_file_gets_its_own_although_the_script_lies_beside_a_namesake(tmp_path):
    sys.path.insert(0, str(tmp_path / "b"))
    assert [load_object(f"{folder}/early.py:tell", "loss_fn")() for folder in "aba"] == ["a", "b", "a"]


def test_a_namesake_that_the_script_has_imported_is_refused(tmp_path):
    sys.path.insert(0, str(tmp_path / "b"))
    importlib.import_module("helpers")
    with pytest.raises(InputError, match=r"b/helpers\.py is imported by that name"):
        load_object("a/early.py:tell", "loss_fn")


def test_a_late_import_is_refused_where_one_process_has_two_of_that_name():
    late, other = "a/late.py:tell", "b/early.py:tell"
    refused = {"expected_exception": InputError, "match": r"a/late\.py imports its neighbour helpers inside a function"}
    lookup.refuse_clashing_neighbours(["a/late.py:other", other])  # It never comes to the import.
    with pytest.raises(**refused):
        RewardRecipe([late, other]).load()
    with pytest.raises(**refused):
        Toolbox(EpisodeSettings(environment_factory={"a": late, "b": other}))
    settings = {"model_name_or_path": "unread", "dataset_mixer_list": ["builtin:arithmetic"]}
    with pytest.raises(**refused):
        make_plan(load_config(None, settings | {"environment_kind": late, "callbacks": {"mine": other}}))


def test_our_own_package_is_no_neighbour_of_a_file_in_a_checkout(tmp_path):
    (tmp_path / "open_rl").mkdir()
    (tmp_path / "open_rl" / "__init__.py").touch()
    (tmp_path / "helper.py").touch()
    (tmp_path / "reward.py").write_text("import helper\nfrom open_rl import InputError\n")
    assert with_imported_files(tmp_path / "reward.py") == [tmp_path / "reward.py", tmp_path / "helper.py"]
