"""The embedded engine, with its CUDA graphs."""

import pytest
import torch

from open_rl.devices.graphs import GraphRecorder
from open_rl.engines.embedded import kv_cache
from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.engines.embedded.next_token import draw_tokens
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from open_rl.types import Sampling
from tests.gpu.checks import MODELS, TOLERANCES, words
from tests.support import load_reference, plain_logprobs

pytestmark = pytest.mark.gpu

CASES = [("qwen3", torch.float32), *((family, torch.bfloat16) for family in MODELS)]


def decoder_of(folder, device, dtype):
    source = open_model(ModelSettings(str(folder)))
    model = load_model(source, device, dtype)
    model.compile_blocks(device.type != "cpu")
    return Decoder(model, source.tokenizer, 10_000 if device.type == "cpu" else None)


def assert_right_logprobs(requests, folder, dtype, temperature):
    reference = load_reference(folder)
    for request in requests:
        sample = request.result.result(0)
        expected = plain_logprobs(reference, request.prompt, sample.tokens, temperature)
        found = torch.tensor(sample.logprob_array.tolist())
        torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype][0], rtol=0)


@pytest.mark.parametrize(("family", "dtype"), CASES, ids=str)
def test_samples_have_transformers_logprobs(device, model_of, monkeypatch, family, dtype):
    monkeypatch.setattr(kv_cache, "_GPU_TILE_TOKENS", 250)  # A window then hides whole tiles.
    requests = [DecodeRequest(words(600, 0)[:length], seed) for length in (1, 140, 600) for seed in range(3)]
    decoder_of(model_of(family), device, dtype).submit(requests, Sampling(24, 0.9, top_p=0.95, stop_ids=(0, 3)))
    assert_right_logprobs(requests, model_of(family), dtype, 0.9)


def test_later_turns_read_what_earlier_ones_left_in_the_cache(device, model_of):
    decoder = decoder_of(model_of("qwen3"), device, torch.float32)
    histories = {episode: words(200, 0) + words(episode, episode) for episode in range(10)}
    for turn in range(3):
        requests = [DecodeRequest(tokens, turn, episode=episode) for episode, tokens in histories.items()]
        decoder.keep_only(histories)
        decoder.submit(requests, Sampling(12, stop_ids=(0, 3)))
        assert_right_logprobs(requests, model_of("qwen3"), torch.float32, 1.0)
        histories = {each.episode: [*each.prompt, *each.result.result().tokens, 7, 8] for each in requests[1:]}


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_tokens_of_a_real_vocabulary_are_drawn_where_float64_draws_them(device, temperature):
    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(64, 151_936, generator=generator)).bfloat16()
    uniforms = torch.rand(64, generator=generator)
    drawn = draw_tokens(logits.to(device), uniforms.to(device), Sampling(1, temperature))
    tokens, logprobs = drawn[:, 0].long(), drawn[:, 1].float()
    exact = (logits.double() / temperature).log_softmax(-1)
    own = exact.gather(1, tokens.cpu()[:, None])[:, 0]
    up_to_it = exact.exp().cumsum(-1).gather(1, tokens.cpu()[:, None])[:, 0]
    assert (up_to_it - own.exp() - 1e-4 <= uniforms).all() and (uniforms <= up_to_it + 1e-4).all()
    torch.testing.assert_close(logprobs.cpu(), own.float(), atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="records a real graph")
def test_a_failed_recording_leaves_the_device_as_it_was(device):
    numbers = torch.ones(4, device=device)
    stream = torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        GraphRecorder().record(lambda: numbers.sum().item())  # A graph cannot wait for the host.
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved
    assert torch.randn(4, device=device).isfinite().all()
    assert GraphRecorder().record(lambda: numbers.sum())().item() == 4
