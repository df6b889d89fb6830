import functools

import pytest

from tests import seeing


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return functools.cache(lambda family="idefics3": seeing.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return seeing.write_rows(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def see(fit, vision_model, rows):
    """Trains a step on all four rows."""

    def run(family="idefics3", **settings):
        usual = {"model_name_or_path": vision_model(family), "dataset_mixer_list": [rows[0]], "num_training_steps": 1}
        return fit(**usual | {"num_unique_prompts_rollout": 4, "response_length": 6} | settings).output_dir

    return run
