"""Real vLLM with pictures, against transformers. Its attention for a CPU cannot run Gemma 3's."""

import pytest

from open_rl import InputError
from tests import seeing, tiny
from tests.real_vllm.test_families import ENGINE, HYBRID, WIDE
from tests.support import metrics_of, traces_of

pytestmark = pytest.mark.vllm
# vLLM's recurrent layers need bfloat16 on a CPU. In that type transformers' own log-probs are up to 0.04 off, and
# positions that ignore a picture's rows and columns put them 0.15 off.
CASES = {"idefics3": ({}, "float32", 1e-4), "qwen3_5": (HYBRID, "bfloat16", 0.08)}
families = pytest.mark.parametrize("family", ["idefics3", pytest.param("qwen3_5", marks=pytest.mark.each_family)])


@pytest.fixture
def see(fit, tmp_path):
    def run(family, **settings):
        fields, dtype, _ = CASES.get(family, CASES["idefics3"])
        model = seeing.save_model(tmp_path / "model", family, has_published_template=False, **WIDE, **fields)
        usual = {"model_name_or_path": model, "model_dtype": dtype, "num_training_steps": 2, "save_freq": 1}
        return fit(**ENGINE, **usual, **settings, learning_rate=1e-3).output_dir

    return run


@families
def test_prompts_with_pictures_follow_a_trained_tower(see, tmp_path, family):
    data, conversations = seeing.write_rows(tmp_path / "data")
    folder = see(family, dataset_mixer_list=[data], num_unique_prompts_rollout=4, train_vision_tower=True)
    tolerance = CASES[family][2]
    updated, stale = seeing.load_reference(folder / "hf_steps" / "step1"), seeing.load_reference(tmp_path / "model")
    seeing.policy_gradient(stale, traces_of(folder, 1), conversations, tolerance=tolerance)
    seeing.policy_gradient(updated, traces_of(folder, 2), conversations, tolerance=tolerance)
    assert max(row["sampler/logprob_diff_max"] for row in metrics_of(folder)) < tolerance
    with pytest.raises(AssertionError, match="not close"):
        seeing.policy_gradient(
            updated, traces_of(folder, 2), conversations[:1] * 2 + conversations[2:], False, tolerance
        )


@pytest.mark.each_family
@pytest.mark.parametrize("family", CASES)
def test_pictures_of_later_turns_under_an_adapter(see, tmp_path, family):
    settings = {"environment_factory": f"{seeing.CODE}:Slides", "reward_fn": [], "per_turn_max_tokens": 4}
    settings["dataset_mixer_list"] = [tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "play. "}])]
    folder = see(family, **settings, num_unique_prompts_rollout=1, response_length=400, use_peft=True)
    seeing.check_episodes(seeing.load_reference(folder / "hf_steps" / "step1"), traces_of(folder, 2), CASES[family][2])


def test_gemma_with_pictures_is_refused_on_a_cpu(see, tmp_path):
    with pytest.raises(InputError, match="On a CPU, vLLM does not let a picture's tokens see each other"):
        see("gemma3", dataset_mixer_list=[seeing.write_rows(tmp_path / "data")[0]])
