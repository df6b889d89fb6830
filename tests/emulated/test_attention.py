"""The GPU's attention and compiled blocks through Triton's interpreter, against transformers."""

import random

import pytest
import torch

from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.learner import trunk
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import Losses
from open_rl.learner.parallelism import Parallelism
from open_rl.learner.settings import LearnerSettings
from open_rl.model.compiler import forget_compiled
from open_rl.model.kernels import paged_attention
from open_rl.model.rows import Row
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import hf_name, load_model, named_parameters
from open_rl.pictures.picture import Picture
from open_rl.pictures.tokens import picture_ids
from open_rl.types import Datum, Sampling
from tests import pretend_graphs, seeing, tiny
from tests.emulated import patches
from tests.support import assert_same_gradient, gradients_of, load_reference, plain_logprobs, row_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def launches():
    return patches.interpret_triton()


def load(folder, dtype=torch.float32, **settings):
    forget_compiled()
    return load_model(
        open_model(ModelSettings(str(folder))), CPU, dtype, Parallelism(LearnerSettings(**settings)).apply
    )


def words(count, seed):
    return random.Random(seed).choices(range(3, 60), k=count)


# Four blocks of 128: a long prompt with three branches, one of which forks again, and an unrelated sample.
PROMPT, SHARED = words(260, 0), words(20, 1)
BRANCHED = [
    (PROMPT, SHARED + words(30, 2)),
    (PROMPT, SHARED + words(9, 3)),
    (PROMPT, words(110, 4)),
    (words(30, 5), words(25, 6)),
]


def assert_as_transformers(model, reference, pairs):
    model.zero_grad()
    reference.zero_grad()
    found = row_of(pairs, CPU).logprobs(model, 1.0)
    expected = torch.cat([plain_logprobs(reference, *pair) for pair in pairs])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(found)) / len(found)
    (found @ weights).backward()
    (expected @ weights).backward()
    for name, parameter in named_parameters(model).items():
        wanted = reference.get_parameter(hf_name(name, model.hf_config.model_type)).grad
        torch.testing.assert_close(parameter.grad, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("llama", {"head_dim": 8}, {}),
        ("olmo3", {"hidden_size": 48, "sliding_window": 150}, {"compile_model": True, "gradient_checkpointing": True}),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 5}, {"compile_model": True}),
    ],
    ids=["heads of 8", "heads of 24, a wide window, compiled and checkpointed", "a narrow window, compiled"],
)
def test_logprobs_and_gradients_match_transformers(tmp_path, launches, family, shape, settings):
    folder = tiny.save_model(tmp_path, family, num_attention_heads=2, num_key_value_heads=1, **shape)
    launches.clear()
    assert_as_transformers(load(folder, **settings), load_reference(folder), BRANCHED)
    assert any("flex_attention_backward" in name or "tem_fused" in name for name in launches)


def test_rows_below_a_trunk_match_transformers_on_the_same_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(trunk, "_PASS_COST", 0)
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 48, "sliding_window": 150}
    folder = tiny.save_model(tmp_path, "olmo3", **shape)
    model, reference = load(folder, compile_model=True, gradient_checkpointing=True), load_reference(folder)
    pairs = [(PROMPT[:140], words(length, length)) for length in (1, 30, 40)]
    data = [Datum.of(*pair).with_inputs(weights=0.02) for pair in pairs]
    before = patches.compiled_graphs()
    output = Learner(model, 1).forward_backward(data, lambda batch: Losses(batch.logprobs()))
    assert output.packed_tokens == 139 + 1 + 30 + 40 and patches.compiled_graphs() - before <= 6
    sum(0.02 * plain_logprobs(reference, *pair).sum() for pair in pairs).backward()
    assert_same_gradient(gradients_of(model), {name: each.grad for name, each in reference.named_parameters()})


def test_every_length_and_window_runs_on_the_same_few_graphs(tmp_path):
    """Qwen3-4B's four queries to a key head once had no kernel for rows of 33 to 127 tokens."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40, "use_sliding_window": True}
    folder = tiny.save_model(tmp_path, "qwen3", num_attention_heads=4, num_key_value_heads=1, **layers)
    model, reference = load(folder, compile_model=True), load_reference(folder)
    before = patches.compiled_graphs()
    for length in (100, 1, 32, 128, 257, 512):
        pair = words(1, 0), words(length, length)
        with torch.no_grad():
            found = row_of([pair], CPU).logprobs(model, 1.0)
        torch.testing.assert_close(found, plain_logprobs(reference, *pair), atol=1e-4, rtol=0)
    for length in (1, 100, 257):
        assert_as_transformers(model, reference, [(words(1, 0), words(length, length))])
    # Attention and the two halves of a block, each with and without gradients.
    assert patches.compiled_graphs() - before == 6


@pytest.mark.parametrize(("heads", "key_heads", "head_dim", "window"), [(6, 2, 24, None), (1, 1, 16, 40)])
def test_the_decoding_kernel_attends_to_scattered_places(monkeypatch, heads, key_heads, head_dim, window):
    monkeypatch.setattr(paged_attention, "_MOST_SPLITS", 2)
    monkeypatch.setattr(paged_attention, "_TILE_KEYS", 32)
    states, q = torch.randn(2, key_heads, 400, head_dim), torch.randn(3, heads, head_dim)
    places = torch.randperm(400).view(4, 100).int()
    rows, positions = torch.tensor([2, 0, 3]), torch.tensor([99, 0, 45])
    new = places[rows, positions]
    k, v = states[:, :, new].transpose(1, 2)
    cache = states.index_fill(2, new.long(), torch.nan)
    found = paged_attention.paged_attention(q, k, v, cache, places, rows, positions, 0.3, window)
    assert torch.equal(cache, states)
    for own, query, row, position in zip(found, q, rows, positions, strict=True):
        keys, values = states[:, :, places[row, : position + 1][-(window or 100) :]]
        expected = torch.nn.functional.scaled_dot_product_attention(
            query[:, None], keys, values, scale=0.3, enable_gqa=True
        )
        torch.testing.assert_close(own, expected[:, 0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)], ids=str)
def test_decoding_with_compiled_blocks_and_the_kernel_gives_transformers_logprobs(
    tmp_path, monkeypatch, caplog, dtype, tolerance
):
    pretend_graphs.install(monkeypatch, attention=None)
    monkeypatch.setattr(pretend_graphs.Recorder, "record", lambda _, work: work)  # It would miss Inductor's kernels.
    monkeypatch.setattr(paged_attention, "_MOST_SPLITS", 1)
    folder = tiny.save_model(tmp_path, "qwen3", spread=0.05)
    decoder = Decoder(load(folder, dtype, compile_model=True), tiny.make_tokenizer(), 1000)
    before = patches.compiled_graphs()
    for count in (2, 9):
        requests = [DecodeRequest(words(5 + seed, 0), seed) for seed in range(count)]
        decoder.submit(requests, Sampling(2))
        for request in requests:
            sample = request.result.result(0)
            expected = plain_logprobs(load_reference(folder), request.prompt, sample.tokens)
            assert sample.logprob_array.tolist() == pytest.approx(expected.tolist(), abs=tolerance)
    assert "CUDA graph" not in caplog.text and patches.compiled_graphs() - before == 2


def test_a_pictures_tokens_see_each_other_across_two_blocks(tmp_path):
    folder = seeing.save_model(tmp_path, "gemma3")
    model, reference = load(folder), seeing.load_reference(folder)
    image = seeing.picture(1)
    picture = Picture.of(seeing.file_of(image))
    own = [*words(123, 0), *picture_ids(picture.key, [9]), 4]
    found = Row([Datum.of(own, SHARED, pictures={picture.key: picture})], CPU, tower=model.vision).logprobs(model, 1.0)
    prompt = [seeing.PLACEHOLDER if token < 0 else token for token in own]
    expected = seeing.plain_logprobs(reference, prompt, SHARED, [image])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    (found.mean() + expected.mean()).backward()
    assert_same_gradient(gradients_of(model), seeing.gradients_of(reference))
