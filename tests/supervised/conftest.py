import itertools

import pytest

import open_rl
from tests import tiny
from tests.supervised.support import ROWS
from tests.support import as_flags, printed_rows


@pytest.fixture
def file_of(tmp_path):
    numbers = itertools.count()
    return lambda rows: tiny.write_rows(tmp_path / f"rows{next(numbers)}.jsonl", rows)


@pytest.fixture
def train(talker_model, tmp_path, file_of):
    """Trains the talker without a report, by default for one step on all of the objective's rows."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def run(objective, rows=None, callbacks=(), **settings):
        usual = {"model_name_or_path": talker_model, "output_dir": next(folders), "learning_rate": 1e-2}
        usual["dataset_mixer_list"] = [file_of(rows or ROWS[objective])]
        return open_rl.fit(objective=objective, callbacks={"report": None, **dict(callbacks)}, **usual | settings)

    return run


@pytest.fixture
def show(cli, talker_model, file_of):
    """Returns what `open-rl data` shows of rows or of a path, and what it says beside that."""

    def run(rows, objective="sft", **settings):
        source = file_of(rows) if isinstance(rows, list) else rows
        settings = {"model_name_or_path": talker_model, "objective": objective, **settings}
        result = cli("data", source, *as_flags(settings))
        return printed_rows(result), result[2]

    return run
