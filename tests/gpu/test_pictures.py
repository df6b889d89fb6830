"""Pictures under the device's defaults."""

import pytest
import transformers

from tests import seeing
from tests.gpu.checks import assert_close_gradient
from tests.support import Gradients, traces_of

has_processors = hasattr(transformers.ProcessorMixin, "replace_image_token")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_processors, reason="needs the images extra's transformers")]


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_a_step_with_a_trained_tower_is_that_of_transformers(fit, tmp_path, family):
    model = seeing.save_model(tmp_path / "model", family, spread=0.03, has_published_template=False)
    data, conversations = seeing.write_rows(tmp_path / "data")
    gradients = Gradients()
    settings = {"model_name_or_path": model, "dataset_mixer_list": [data], "num_unique_prompts_rollout": 4}
    folder = fit(
        **settings, train_vision_tower=True, num_training_steps=1, callbacks={"gradients": gradients}
    ).output_dir
    expected = seeing.policy_gradient(seeing.load_reference(model), traces_of(folder, 1), conversations, True, 0.1)
    for name in [name for name in expected if name.endswith("k_proj.bias")]:  # Their gradient is zero, and rounding.
        del expected[name], gradients[1][name]
    assert_close_gradient(gradients[1], expected)
