"""Real vLLM follows the trainer on the families that run as transformers' own modules.

olmo_hybrid is missing, since vLLM has no CPU kernels for its recurrent layers.
"""

import pytest

from open_rl import InputError
from tests import tiny
from tests.real_vllm.test_sync import gap_to_transformers
from tests.support import ROOT, metrics_of

pytestmark = pytest.mark.vllm
ENGINE = {"vllm_num_engines": 1, "kv_cache_gib": 0.05, "async_steps": 0}
# On a CPU, vLLM takes no attention heads narrower than 32.
WIDE = {"hidden_size": 128, "head_dim": 32, "spread": 0.03}
# Its recurrent layers need bfloat16, and heads of 64 or 128.
HYBRID = {
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {**tiny.WRAPPED["qwen3_5_text"]["rope_parameters"], "mrope_section": [4, 2, 2]},
}
each_family = pytest.mark.each_family


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", *(pytest.param(name, marks=each_family) for name in ("gemma3", "mistral", "olmoe", "smollm3"))],
)
def test_sampler_and_trainer_agree_over_several_syncs(fit, tmp_path, family):
    # OLMoE's clip_qkv is refused with vLLM, and the published models leave it unset.
    model = tiny.save_model(tmp_path / "model", family, **WIDE, **({"clip_qkv": None} if family == "olmoe" else {}))
    folder = fit(model_name_or_path=model, **ENGINE, save_freq=1).output_dir
    assert max(row["sampler/logprob_diff_max"] for row in metrics_of(folder)) < 1e-3
    assert gap_to_transformers(folder, 3, folder / "hf_steps" / "step2") < 1e-3
    assert gap_to_transformers(folder, 3, folder / "hf_steps" / "step1") > 0.05


@each_family
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe"])
def test_hybrids_agree_as_closely_as_bfloat16_allows(fit, tmp_path, family):
    model = tiny.save_model(tmp_path / "model", family, **WIDE, **HYBRID)
    folder = fit(model_name_or_path=model, **ENGINE, model_dtype="bfloat16", save_freq=1).output_dir
    current, stale = (gap_to_transformers(folder, 3, folder / "hf_steps" / step) for step in ("step2", "step1"))
    assert max(row["sampler/logprob_diff_mean"] for row in metrics_of(folder)) < 0.02
    assert current < stale / 5


@each_family
def test_bfloat16_sampling_with_float32_logits_follows_float32_training(fit, tmp_path):
    """A GPU's engines get this override by default."""
    model = tiny.save_model(tmp_path / "model", "qwen3", **WIDE)
    settings = {"sampler_dtype": "bfloat16", "vllm_extra_args": '--hf-overrides={"head_dtype": "float32"}'}
    folder = fit(model_name_or_path=model, **ENGINE, **settings).output_dir
    assert all(1e-4 < row["sampler/logprob_diff_mean"] < 0.02 for row in metrics_of(folder))


def test_an_adapter_on_a_mixture_of_experts_is_refused_on_a_cpu(fit, tiny_model):
    with pytest.raises(InputError, match="cannot serve LoRA on a mixture of experts"):
        fit(model_name_or_path=tiny_model("qwen3_moe"), **ENGINE, use_peft=True)


@each_family
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_an_adapter_on_a_mixture_of_experts_is_served_over_the_right_experts(fit, tmp_path, monkeypatch, family):
    monkeypatch.setattr("open_rl.run.planning.check_lora_on_vllm", lambda *arguments: None)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    is_hybrid = family == "qwen3_5_moe"
    model = tiny.save_model(tmp_path / "model", family, **WIDE, **(HYBRID if is_hybrid else {}))
    settings = {"model_dtype": "bfloat16" if is_hybrid else "float32", "use_peft": True, "lora_r": 4}
    settings["vllm_extra_args"] = "--worker-cls tests.real_vllm.cpu_experts.Worker"
    folder = fit(model_name_or_path=model, **ENGINE, **settings).output_dir
    assert max(row["sampler/logprob_diff_mean"] for row in metrics_of(folder)) < (0.02 if is_hybrid else 1e-4)
