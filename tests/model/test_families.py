"""The families that run as transformers' own modules, and the text parts of multimodal ones, against transformers."""

import functools
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from open_rl import InputError, Stopped
from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses
from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model import delta_net, families, rows
from open_rl.model.compiler import forget_compiled
from open_rl.model.kernels.flex_attention import FlexLayout
from open_rl.model.names import named_parameters
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from open_rl.types import Datum, Sampling
from tests import talker, tiny
from tests.critic_reference import PPO
from tests.lora_reference import largest_gap, peft_policy_gradient
from tests.support import (
    Gradients,
    assert_same_gradient,
    both_models,
    gradients_of,
    killed,
    load_reference,
    plain_gradient,
    plain_logprobs,
    relative_error,
    row_of,
    same_weights,
    text_gradients,
    traces_of,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
NEW = [*tiny.WRAPPED, *tiny.MULTIMODAL]
BOTH = "qwen3_5_moe_text"  # It has experts and recurrent layers.


def test_every_tested_family_has_a_case():
    assert sorted(families.TESTED) == sorted([*tiny.FAMILIES, *NEW, "idefics3"])  # See tests/pictures.


def random_pairs(seed):
    """With three tokens, prefixes of every length are shared. Some runs are longer than the delta rule's chunks."""
    rng = np.random.default_rng(seed)
    header = rng.integers(3, 60, [0, 3, 70][seed % 3]).tolist()
    pieces = [rng.integers(0, 3, rng.integers(1, 8)).tolist() for _ in range(12)]
    return [(header + prompt, completion) for prompt, completion in zip(pieces[:6], pieces[6:], strict=True)]


@pytest.mark.parametrize("family", NEW)
def test_random_trees_give_transformers_logprobs_and_gradients(tiny_model, family):
    model, reference = both_models(tiny_model(family))
    for seed in range(3):
        pairs = random_pairs(seed)
        model.zero_grad()
        reference.zero_grad()
        expected = [plain_logprobs(reference, *pair) for pair in pairs]
        weights = [torch.linspace(-1, 2, len(each)) / 20 for each in expected]
        (torch.cat(expected) @ torch.cat(weights)).backward()
        data = [Datum.of(*pair).with_inputs(weights=own) for pair, own in zip(pairs, weights, strict=True)]
        learner = Learner(model, row_tokens=[999, 20, 999][seed])
        output = learner.forward_backward(data, lambda batch: Losses(p := batch.logprobs(), reported=p))
        assert np.abs(np.concatenate(output.reported) - torch.cat(expected).detach().numpy()).max() < 1e-4
        assert_same_gradient(gradients_of(model), text_gradients(reference))


@pytest.mark.parametrize("family", NEW)
@pytest.mark.parametrize("cache_tokens", [150, 10_000])
@pytest.mark.slow_after_first_case
def test_samples_have_transformers_logprobs_whatever_the_cache(tiny_model, family, cache_tokens):
    model, reference = both_models(tiny_model(family))
    prompts = [prompt for seed in range(3) for prompt, _ in random_pairs(seed)[:3]]
    prompts += [[8], prompts[-1][:40]]
    requests = [DecodeRequest(prompt, seed) for seed, prompt in enumerate(prompts * 2)]
    Decoder(model, tiny.make_tokenizer(), cache_tokens).submit(requests, Sampling(7, stop_ids=tuple(range(8))))
    results = [(request.prompt, request.result.result(0)) for request in requests]
    samples = [
        {"prompt_tokens": p, "completion_tokens": c.tokens, "logprobs": c.logprob_array.tolist()} for p, c in results
    ]
    assert len({len(c.tokens) for _, c in results}) > 2 and largest_gap(reference, samples) < 1e-4


def test_a_gpus_padded_row_gives_the_same_recurrence(tiny_model, monkeypatch):
    class Padded(FlexLayout):
        def attend(self, layer, q, k, v, scale, window):
            size = len(self._tree)
            own = rows.TreeLayout(self._tree, q.device).attend(layer, q[:size], k[:size], v[:size], scale, window)
            return torch.cat([own, q[size:]])

    model, _ = both_models(tiny_model(BOTH))
    data = [Datum.of(*pair).with_inputs(weights=1.0) for pair in random_pairs(1)]
    plain = Learner(model, 999).forward_backward(data, lambda batch: Losses(batch.logprobs()))
    monkeypatch.setattr(rows, "build_layout", Padded)
    padded = Learner(model, 999).forward_backward(data, lambda batch: Losses(batch.logprobs()))
    assert padded.loss == pytest.approx(plain.loss) and padded.metrics == plain.metrics


@pytest.mark.parametrize("family", NEW)
@pytest.mark.slow_after_first_case
def test_a_run_resumes_exactly_and_its_exports_have_the_sources_tensors(fit, cli, tiny_model, tmp_path, family):
    source, gradients = tiny_model(family), Gradients()
    settings = {"model_name_or_path": source, "num_training_steps": 2, "checkpoint_state_freq": 1, "save_freq": 1}
    settings |= {"gradient_checkpointing": True, "output_dir": tmp_path / "run"}
    result = fit(**settings, callbacks={"gradients": gradients})
    folder = result.output_dir
    assert_same_gradient(gradients[1], plain_gradient(load_reference(source), traces_of(folder, 1)))
    assert largest_gap(load_reference(folder / "hf_steps" / "step1"), traces_of(folder, 2)) < 1e-4

    before, after = weights_of(source), weights_of(result.model_dir)
    assert {name: value.shape for name, value in before.items()} == {name: value.shape for name, value in after.items()}
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "vis" in name or "multi_modal" in name}
    assert not list(result.model_dir.glob("open_rl_*tensors*"))
    kind = transformers.AutoModelForImageTextToText if family in tiny.MULTIMODAL else transformers.AutoModelForCausalLM
    assert not any(kind.from_pretrained(result.model_dir, output_loading_info=True)[1].values())
    assert cli("export", folder, tmp_path / "again")[0] == 0 and same_weights(tmp_path / "again", result.model_dir)

    resumed = fit(
        **settings | {"output_dir": tmp_path / "resumed"}, resume_from_checkpoint=folder / "checkpoints/step1"
    )
    assert same_weights(resumed.model_dir, result.model_dir)


def test_a_checkpoint_as_the_model_still_exports_whole(fit, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("qwen3_5_moe"), tmp_path / "source")
    stored = load_file(source / "model.safetensors")
    # As Qwen publishes them: the experts stacked, and a head that predicts further tokens.
    stacks = {name: value for name, value in load_reference(source).state_dict().items() if ".experts." in name}
    stored = {name: value for name, value in stored.items() if ".experts." not in name}
    stored |= {name.replace("model.", "model.language_model."): value for name, value in stacks.items()}
    save_file(stored | {"mtp.fc.weight": torch.ones(3, 3).bfloat16()}, source / "model.safetensors")
    (source / "preprocessor_config.json").write_text("{}")
    first = fit(model_name_or_path=source, num_training_steps=1)
    assert largest_gap(load_reference(source), traces_of(first.output_dir, 1)) < 1e-4
    shutil.rmtree(source)
    second = fit(model_name_or_path=first.output_dir / "checkpoints" / "step1", num_training_steps=1, learning_rate=0)
    assert same_weights(first.model_dir, second.model_dir) and (second.model_dir / "preprocessor_config.json").exists()
    assert weights_of(second.model_dir).keys() == {*stored, "mtp.fc.weight"}


@pytest.mark.parametrize("family", ["olmo_hybrid", "qwen3_moe", "qwen3_5_moe", "gemma3"])
@pytest.mark.slow_after_first_case
def test_lora_matches_peft_and_merges(fit, tiny_model, family):
    source, gradients = tiny_model(family), Gradients()
    settings = {"use_peft": True, "lora_r": 4, "num_training_steps": 2, "checkpoint_state_freq": 1, "save_freq": 1}
    folder = fit(model_name_or_path=source, beta=0.0, callbacks={"gradients": gradients}, **settings).output_dir
    adapter, samples = folder / "checkpoints" / "step1" / "adapter", traces_of(folder, 2)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True, attn_implementation="eager")
    expected = {
        name.replace("language_model.", ""): each for name, each in peft_policy_gradient(model, samples).items()
    }
    assert_same_gradient(gradients[2], expected)
    assert largest_gap(model, samples) < 1e-4 and largest_gap(load_reference(folder / "hf_steps/step1"), samples) < 1e-4
    again = fit(model_name_or_path=adapter, use_peft=True, num_training_steps=1).output_dir
    assert largest_gap(model, traces_of(again, 1)) < 1e-4


@pytest.mark.slow
def test_episodes_with_recurrent_layers_and_experts_resume_exactly(fit, tiny_model, tmp_path):
    class Echo:
        def reset(self, **row):
            self.turns = 0

        def step(self, text):
            self.turns += 1
            return f"go on {self.turns}", float(len(text) % 3), self.turns == 3

    settings = {"model_name_or_path": tiny_model(BOTH), "environment_factory": Echo, "response_length": 80}
    settings |= {"per_turn_max_tokens": 40, "checkpoint_state_freq": 1, "num_training_steps": 2}
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "run", callbacks=killed("pre_optim_step", 2))
    resumed, unbroken = fit(**settings, output_dir=tmp_path / "run"), fit(**settings)
    turns = [turn for sample in traces_of(unbroken.output_dir, 1) for turn in talker.turns_of(sample)[1:]]
    assert turns and largest_gap(load_reference(tiny_model(BOTH)), turns) < 1e-4
    assert resumed.metrics["sampler/logprob_diff_max"] < 1e-4 and same_weights(resumed.model_dir, unbroken.model_dir)


def test_bfloat16_and_a_critic_work(fit, tiny_model):
    source, gradients = tiny_model("qwen3_5_text"), Gradients()
    result = fit(model_name_or_path=source, model_dtype="bfloat16", num_training_steps=1, callbacks={"g": gradients})
    expected = plain_gradient(load_reference(source), traces_of(result.output_dir, 1))
    assert 1e-4 < max(relative_error(gradients[1][name], expected[name]) for name in expected) < 0.1
    metrics = fit(model_name_or_path=tiny_model(BOTH), model_dtype="bfloat16", use_peft=True, **PPO).metrics
    assert metrics["critic/grad_norm"] > 0 and metrics["sampler/logprob_diff_mean"] < 0.05


def test_the_experts_load_is_that_of_transformers_routers(tiny_model):
    model, reference = both_models(tiny_model("olmoe"))
    tokens = [5, 6, 5, 7]
    routers = reference(torch.tensor([tokens]), output_router_logits=True).router_logits
    counts = torch.stack([logits.topk(2).indices.flatten().bincount(minlength=4) for logits in routers])
    data = [Datum.of(tokens, [8]).with_inputs(weights=1.0)] * 2
    metrics = Learner(model, 99).forward_backward(data, lambda batch: Losses(batch.logprobs())).metrics
    busiest = counts.amax(1) / 2
    idle = (counts == 0).float().mean()
    assert metrics == {
        "experts/load_max": busiest.max(),
        "experts/load_avg": busiest.mean(),
        "experts/idle_share": idle,
    }


def test_experts_give_the_same_gradient_each_time_on_several_threads(tiny_model):
    model, _ = both_models(tiny.save_model(tiny_model("olmoe").with_name("wide"), "olmoe", num_experts_per_tok=4))
    data = [Datum.of([3], np.random.default_rng(0).integers(0, 64, 500)).with_inputs(weights=1.0)]
    threads, found = torch.get_num_threads(), []
    torch.set_num_threads(4)
    for _ in range(4):
        model.zero_grad()
        Learner(model, 999).forward_backward(data, lambda batch: Losses(batch.logprobs()))
        found.append(model.model.embed_tokens.weight.grad)
    torch.set_num_threads(threads)
    assert all(torch.equal(found[0], each) for each in found)


def test_an_untested_family_may_be_tried(fit, tmp_path):
    source = tiny.save_model(tmp_path / "phi3", "phi3")
    with pytest.raises(InputError, match="try_untested_family"):
        fit(model_name_or_path=source)
    folder = fit(model_name_or_path=source, try_untested_family=True, num_training_steps=1).output_dir
    assert largest_gap(load_reference(source), traces_of(folder, 1)) < 1e-4


@pytest.mark.parametrize(
    ("family", "shape", "named"),
    [
        ("granite", {"logits_scaling": 4.0}, "differ from those of plain forward passes"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, "the argument s_aux"),
        ("qwen3_next", tiny.WRAPPED[BOTH], "linear attention of qwen3_next"),
        ("gemma2", {}, "softcapping"),
    ],
)
def test_an_untested_family_that_would_be_wrong_is_refused(fit, tmp_path, family, shape, named):
    with pytest.raises(InputError, match=named):
        fit(model_name_or_path=tiny.save_model(tmp_path / family, family, **shape), try_untested_family=True)


def test_the_check_at_the_start_catches_a_recurrence_that_ignores_the_tree(fit, tiny_model, monkeypatch):
    def unbranched(self, hidden_states, layout=None, **options):
        return super(delta_net._TreeDeltaNet, self).forward(hidden_states, **options)

    monkeypatch.setattr(delta_net._TreeDeltaNet, "forward", unbranched)
    with pytest.raises(InputError, match="differ from those of plain forward passes"):
        fit(model_name_or_path=tiny_model("olmo_hybrid"))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mistral", ["--tensor_parallel_degree", 2, "--num_learners_per_node", 2]),
        ("olmo_hybrid", ["--sequence_parallel_size", 2, "--num_learners_per_node", 2]),
        ("olmoe", ["--activation_memory_budget", 0.5]),
        ("gemma3", ["--vllm_server_urls", "http://127.0.0.1:9"]),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(cli, tiny_model, base_settings, family, flags):
    plain = [
        "check",
        "--model_name_or_path",
        tiny_model(family),
        "--dataset_mixer_list",
        *base_settings["dataset_mixer_list"],
    ]
    assert cli(*plain, "--gpus", 1)[0] == 0
    status, _, errors = cli(*plain, *flags)
    assert status == 2 and f"{flags[0][2:]} is not supported for {family} models" in errors


@pytest.mark.slow
@pytest.mark.parametrize("family", [BOTH, "mistral"])
def test_compiled_parts_give_transformers_gradient_on_a_fixed_number_of_graphs(tiny_model, monkeypatch, family):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_with = functools.partial(torch.compile, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: compile_with(function, **rest))
    forget_compiled()
    prepare = Parallelism(LearnerSettings(compile_model=True, gradient_checkpointing=True)).apply
    model = load_model(open_model(ModelSettings(str(tiny_model(family)))), torch.device("cpu"), torch.float32, prepare)
    reference = load_reference(tiny_model(family))
    counts = []
    for seed in range(3):
        pairs = random_pairs(seed)
        row_of(pairs, model.device).logprobs(model, 1.0).mean().backward()
        torch.cat([plain_logprobs(reference, *pair) for pair in pairs]).mean().backward()
        counts.append(len(graphs))
    forget_compiled()
    found = {name: value.grad for name, value in named_parameters(model).items()}
    assert_same_gradient(found, text_gradients(reference))
    assert 4 <= counts[0] == counts[-1]


def test_one_learner_multiplies_experts_in_its_type_of_computation(tiny_model):
    model = load_model(open_model(ModelSettings(str(tiny_model("olmoe")))), torch.device("cpu"), torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        row_of(random_pairs(0), model.device).logprobs(model, 1.0).sum().backward()
    products = [event for event in profile.events() if event.name == "aten::_grouped_mm"]
    assert {kind for event in products for kind in event.input_dtypes[:2]} == {"c10::BFloat16"}
    assert all(value.grad.dtype == torch.float32 and value.grad.any() for value in model.parameters())


@pytest.mark.parametrize(
    ("family", "device", "has_fla", "warns"),
    [
        (BOTH, "cuda", False, True),
        (BOTH, "cuda", True, False),
        (BOTH, "cpu", False, False),
        ("olmoe", "cuda", False, False),
    ],
)
def test_a_hybrid_on_a_gpu_asks_for_its_kernels(monkeypatch, caplog, family, device, has_fla, warns):
    monkeypatch.setattr(delta_net, "find_spec", lambda name: has_fla or None)
    delta_net.warn_of_slow_kernels(tiny.make_config(family), torch.device(device))
    assert ("hybrid extra" in caplog.text) == warns
