"""What `vllm serve` is told about the model, and what users add to that."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from open_rl import InputError
from open_rl.cli.flags import config_from
from open_rl.engines.extra_arguments import extra_words
from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.model_arguments import lora_target_arguments, sequence_limit_arguments
from tests.support import arguments_for_vllm

ATTENTION = ["k_proj", "o_proj", "q_proj", "v_proj"]


def test_vllm_wraps_only_the_adapters_layers_and_the_users_arguments_come_last(fit, tiny_model, monkeypatch):
    monkeypatch.setattr("open_rl.run.planning.check_lora_on_vllm", lambda *_: None)  # It refuses this on a CPU.
    settings = {"use_peft": True, "vllm_extra_args": "--max-num-seqs 7"}
    arguments = arguments_for_vllm(fit, monkeypatch, model_name_or_path=tiny_model("qwen3_moe"), **settings)
    *targets, flag, value = arguments[arguments.index("--lora-target-modules") + 1 :]
    assert set(ATTENTION) <= set(targets) <= {*ATTENTION, "gate_proj", "up_proj", "down_proj"}
    assert (flag, value) == ("--max-num-seqs", "7")


def test_a_server_for_any_adapter_wraps_every_linear_layer_and_no_expert(tiny_model):
    config = AutoConfig.from_pretrained(tiny_model("olmoe"))
    assert lora_target_arguments(config) == ["--lora-target-modules", *sorted([*ATTENTION, "lm_head"])]


def hybrid(hidden, feed_forward, layers, value_heads, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": feed_forward, "num_hidden_layers": layers}
    sizes |= {"linear_num_value_heads": value_heads, "num_attention_heads": heads, "num_key_value_heads": 4}
    return AutoConfig.for_model("qwen3_5_text", **sizes, vocab_size=248_320, head_dim=256)


@pytest.mark.parametrize(
    ("shape", "settings", "allowed"),
    [
        # vLLM gives Qwen3.5-27B 856 blocks on an H100 in FP8. bfloat16 takes 25 GB more, which leaves about 350.
        ((5120, 17408, 64, 48, 24), {}, range(64, 300)),
        ((5120, 17408, 64, 48, 24), {"vllm_tensor_parallel_size": 4}, [1024]),
        # The 4B has 24 GiB less 9 for its weights, and a block is 17 MiB.
        ((2560, 9216, 32, 32, 16), {"single_gpu_mode": True}, range(128, 700)),
    ],
)
def test_a_hybrid_runs_no_more_samples_than_an_h100_has_states_for(monkeypatch, shape, settings, allowed):
    config, engine = hybrid(*shape), EngineSettings(vllm_num_engines=1, **settings)
    assert sequence_limit_arguments(config, engine, "bfloat16") == []
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=85_000_000_000))
        (argument,) = sequence_limit_arguments(config, engine, "bfloat16")
        assert sequence_limit_arguments(AutoConfig.for_model("qwen3"), engine, "bfloat16") == []
    assert int(argument.removeprefix("--max-num-seqs=")) in allowed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vllm_extra_args", "--max-num-seqs 8 --seed 1", "--seed", "2"], ["--max-num-seqs", "8", "--seed", "1"]),
        (["--vllm_extra_args=--max-num-seqs=8"], ["--max-num-seqs=8"]),
        (["--vllm_extra_args", "--max-num-seqs", "8"], ["--max-num-seqs", "8"]),
        (["--vllm_extra_args", "--compilation-config", '{"mode": 0}'], ["--compilation-config", '{"mode": 0}']),
        (["--vllm_extra_args", '--compilation-config={"mode": 0}'], ['--compilation-config={"mode": 0}']),
        (["--vllm_extra_args", """--compilation-config '{"mode": 0}'"""], ["--compilation-config", '{"mode": 0}']),
        (["--vllm_extra_args", "--seed", "2"], []),
    ],
)
def test_further_arguments_are_read_as_people_write_them(flags, words):
    assert extra_words(config_from(["--vllm_num_engines", "1", *flags]).engine.vllm_extra_args) == words


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("--logprobs_mode raw_logprobs", "cannot hold --logprobs-mode"),
        ("--seed 1 -tp=2", "Set vllm_tensor_parallel_size"),
        ("-dp 2", "Raise vllm_num_engines"),
        ("max-num-seqs 8", "begins with max-num-seqs"),
        ("--chat-template 'open", "Mend its quotes"),
    ],
)
def test_further_arguments_that_would_break_training_are_refused(entry, message):
    with pytest.raises(InputError, match=message):
        EngineSettings(vllm_num_engines=1, vllm_extra_args=[entry])


def test_an_abbreviation_of_a_flag_that_the_run_needs_is_refused_too():
    with pytest.raises(InputError, match="Set vllm_tensor_parallel_size instead"):
        extra_words(["--tensor-parallel 2"])
