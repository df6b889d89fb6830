import asyncio
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from open_rl.engines.embedded import kv_cache
from open_rl.engines.embedded.decoder import Decoder, Request
from open_rl.engines.embedded.engine import EmbeddedEngine
from open_rl.engines.embedded.next_token import draw_tokens
from open_rl.engines.interface import Session
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.weights import load_model
from open_rl.processes.halt import Halt
from open_rl.types import Sampling
from tests import tiny
from tests.support import load_reference, plain_logprobs

HEADER = list(range(3, 43))
PROMPTS = [[*HEADER, 5, 6, 7], [*HEADER, 5, 9], [*HEADER[:20], 0, 0, 4], [8], [*HEADER, 5, 6, 7, 8]]


@pytest.fixture(scope="module", params=["llama", "gemma3_text"])
def folder(request, tiny_model):
    return tiny_model(request.param)


@pytest.fixture(scope="module")
def sample(folder):
    source = open_model(ModelSettings(str(folder)))
    model = load_model(source, torch.device("cpu"), torch.float32)

    def run(requests, sampling, cache_tokens=10_000):
        requests = [Request(prompt, seed) for prompt, seed in requests]
        Decoder(model, source.tokenizer, cache_tokens).submit(requests, sampling)
        return [request.result.result(0) for request in requests]

    run.model = model
    return run


REQUESTS = [(prompt, 100 * number + seed) for number, prompt in enumerate(PROMPTS) for seed in range(4)]
STOPPING = Sampling(16, 0.5, stop_ids=(0, 3, 4, 5, 6))


@pytest.mark.parametrize("cache_tokens", [60, 130, 10_000])
def test_a_sample_depends_on_its_seed_and_not_on_the_batch_or_the_budget(sample, folder, cache_tokens):
    together = sample(REQUESTS, STOPPING, cache_tokens)
    reference = load_reference(folder)
    assert len({len(completion.tokens) for completion in together}) > 2
    for request, completion in zip(REQUESTS, together, strict=True):
        assert completion.tokens == sample([request], STOPPING)[0].tokens
        expected = plain_logprobs(reference, request[0], completion.tokens, 0.5)
        assert (torch.tensor(completion.logprobs) - expected).abs().max() < 1e-4
        assert not set(completion.tokens[:-1]) & set(STOPPING.stop_ids)
        assert completion.finish_reason == ("stop" if completion.tokens[-1] in STOPPING.stop_ids else "length")


def test_a_shared_prefix_is_computed_once_and_finished_samples_leave(sample, monkeypatch):
    monkeypatch.setattr(kv_cache, "ROWS_AT_ONCE", 1)  # No filler tokens in the count.
    computed = []
    with sample.model.embeddings.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel())):
        completions = sample(REQUESTS, STOPPING)
    prefixes = {tuple(prompt[:end]) for prompt in PROMPTS for end in range(1, len(prompt))}
    assert sum(computed) == len(prefixes) + sum(len(completion.tokens) for completion in completions)


def test_a_small_budget_bounds_how_many_samples_run(sample):
    running = []
    with sample.model.lm_head.register_forward_hook(lambda _, __, out: running.append(0 if out is None else len(out))):
        sample(REQUESTS, Sampling(16), cache_tokens=130)
    assert 1 < max(running) <= (130 - len(HEADER)) // 16


def test_the_gpus_attention_gives_the_same_samples(sample, monkeypatch):
    expected = sample(REQUESTS, STOPPING)
    monkeypatch.setattr(kv_cache, "attend_partially", kv_cache.attend_with_products)
    for found, wanted in zip(sample(REQUESTS, STOPPING), expected, strict=True):
        assert found.tokens == wanted.tokens
        assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_greedy_sampling_is_transformers(sample, folder):
    expected = load_reference(folder).generate(torch.tensor(PROMPTS[:1]), do_sample=False, max_new_tokens=10)
    assert (
        sample([(PROMPTS[0], 0)], Sampling(10, 0, stop_ids=(0,)))[0].tokens == expected[0, len(PROMPTS[0]) :].tolist()
    )


def test_a_stop_string_ends_a_sample_with_the_token_that_completes_it(sample):
    free = sample([(PROMPTS[0], seed) for seed in range(20)], Sampling(30))
    seed, tokens = next((n, c.tokens) for n, c in enumerate(free) if all(3 <= token < 39 for token in c.tokens[5:7]))
    decode = tiny.make_tokenizer().decode
    stop = decode(tokens[5:7])
    end = next(length for length in range(1, 8) if stop in decode(tokens[:length]))
    (stopped,) = sample([(PROMPTS[0], seed)], Sampling(30, stop_strings=(stop,)))
    assert (stopped.tokens, stopped.finish_reason) == (tokens[:end], "stop")


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.5, 0.15, 0.25]), (1, 0.7, [0, 2 / 3, 0, 1 / 3]), (0.5, 1, [0.029, 0.725, 0.065, 0.181])],
)
def test_tokens_are_drawn_with_the_right_probabilities(temperature, top_p, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(2000, 4)
    tokens, logprobs = draw_tokens(logits, (torch.arange(2000) + 0.5) / 2000, temperature, top_p)
    counts = Counter(tokens.tolist())
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=2e-3)
    torch.testing.assert_close(logprobs, torch.log_softmax(logits[0] / temperature, 0)[tokens])


def test_a_round_waits_for_every_live_episode_and_takes_them_in_the_order_of_their_sessions(sample):
    async def arrive_backwards():
        calls = []
        for number in (2, 1, 0):
            assert not engine.needs_learners(live_episodes=3)
            call = engine.sample(np.array(PROMPTS[number]), STOPPING, seed=number, session=Session(0, number))
            calls.append(asyncio.create_task(call))
            await asyncio.sleep(0)
        assert engine.needs_learners(live_episodes=3)
        engine.run_on_learners()
        return await asyncio.gather(*reversed(calls))

    decoder = Decoder(sample.model, tiny.make_tokenizer(), 10_000)
    engine = EmbeddedEngine(decoder, Halt())
    with mock.patch.object(decoder, "submit", wraps=decoder.submit) as submit:
        found = asyncio.run(arrive_backwards())
    assert [request.seed for request in submit.call_args.args[0]] == [0, 1, 2]
    assert [each.logprobs for each in found] == [
        each.logprobs for each in sample(zip(PROMPTS, range(3), strict=False), STOPPING)
    ]
