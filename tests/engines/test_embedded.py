import asyncio
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from open_rl.engines.embedded import layouts
from open_rl.engines.embedded.decoder import Decoder, DecodeRequest
from open_rl.engines.embedded.engine import EmbeddedEngine
from open_rl.engines.embedded.kv_cache import Tile
from open_rl.engines.embedded.next_token import draw_tokens
from open_rl.engines.embedded.prompt_blocks import blocks_of
from open_rl.engines.interface import EpisodeId
from open_rl.model.fused import FrozenHead
from open_rl.model.kernels import cpu_block_attention, cpu_products
from open_rl.model.logprobs import token_logprobs
from open_rl.model.settings import ModelSettings
from open_rl.model.source import open_model
from open_rl.model.tree import build_tree
from open_rl.model.weights import load_model
from open_rl.processes.halt import Halt
from open_rl.types import Sampling
from tests import pretend_graphs, tiny
from tests.support import both_models, load_reference, plain_logprobs, rows_while_sampling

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
        requests = [DecodeRequest(prompt, seed) for prompt, seed in requests]
        Decoder(model, source.tokenizer, cache_tokens).submit(requests, sampling)
        return [request.result.result(0) for request in requests]

    run.model = model
    return run


REQUESTS = [(prompt, 100 * number + seed) for number, prompt in enumerate(PROMPTS) for seed in range(4)]
STOPPING = Sampling(16, 0.5, stop_ids=(0, 3, 4, 5, 6))


@pytest.mark.parametrize("cache_tokens", [60, 130, 10_000])
def test_cancelled_samples_are_dropped_at_once_and_the_others_are_not_disturbed(sample, folder, cache_tokens):
    sampling = Sampling(16, 0.5)
    requests = [DecodeRequest(prompt, seed, ticket=number) for number, (prompt, seed) in enumerate(REQUESTS)]
    kept = [1, 10, 19]
    asked = []

    def cancelled():
        asked.append(1)
        return set(range(20)) - set(kept) if len(asked) > 2 else set()

    tokenizer = open_model(ModelSettings(str(folder))).tokenizer
    Decoder(sample.model, tokenizer, cache_tokens, cancelled=cancelled).submit(requests, sampling)
    assert [number for number, request in enumerate(requests) if request.result.done()] == kept
    expected = sample([REQUESTS[number] for number in kept], sampling)
    assert [requests[number].result.result().tokens for number in kept] == [each.tokens for each in expected]
    assert len(asked) <= 3 + 16 * len(kept)


@pytest.mark.parametrize("cache_tokens", [60, 130, 10_000])
@pytest.mark.slow_after_first_case
def test_a_sample_depends_on_its_seed_and_not_on_the_batch_or_the_budget(sample, folder, cache_tokens):
    together = sample(REQUESTS, STOPPING, cache_tokens)
    reference = load_reference(folder)
    assert len({len(completion.tokens) for completion in together}) > 2
    for request, completion in zip(REQUESTS, together, strict=True):
        assert completion.tokens == sample([request], STOPPING)[0].tokens
        expected = plain_logprobs(reference, request[0], completion.tokens, 0.5)
        assert (torch.tensor(completion.logprob_array.tolist()) - expected).abs().max() < 1e-4
        assert not set(completion.tokens[:-1]) & set(STOPPING.stop_ids)
        assert completion.finish_reason == ("stop" if completion.tokens[-1] in STOPPING.stop_ids else "length")


def test_a_shared_prefix_is_computed_once_and_finished_samples_leave(sample, monkeypatch):
    passes = rows_while_sampling(monkeypatch)
    completions = sample(REQUESTS, STOPPING)
    prefixes = {tuple(prompt[:end]) for prompt in PROMPTS for end in range(1, len(prompt))}
    assert sum(rows for _, rows in passes) == len(prefixes) + sum(len(completion.tokens) for completion in completions)


def test_a_small_budget_bounds_how_many_samples_run(sample, monkeypatch):
    passes = rows_while_sampling(monkeypatch)
    sample(REQUESTS, Sampling(16), cache_tokens=130)
    running = [rows for decodes, rows in passes if decodes]
    assert 1 < max(running) <= (130 - len(HEADER)) // 16


def test_attention_through_onednn_gives_the_logprobs_of_transformers(sample, folder, monkeypatch):
    monkeypatch.setattr(cpu_products, "_PREFERS_ONEDNN", True)
    monkeypatch.setattr(cpu_block_attention, "_FEW_SCORES", 1)
    reference = load_reference(folder)
    # Tiles are small under this budget, so some queries see no key of a tile that they read.
    for (prompt, _), completion in zip(REQUESTS, sample(REQUESTS, STOPPING, cache_tokens=60), strict=True):
        expected = plain_logprobs(reference, prompt, completion.tokens, 0.5)
        assert (torch.tensor(completion.logprob_array.tolist()) - expected).abs().max() < 1e-4


def efficient_attention(q, k, v, bias, compute_log_sumexp, scale):
    """What torch's kernel for a GPU asks of its inputs, and the form of its results."""
    assert q.shape[1] == k.shape[1] and bias.shape == (*q.shape[:-1], k.shape[2]) and bias.dtype == q.dtype
    assert bias.stride(-1) == 1 or bias.shape[-1] == 1
    assert all(stride % 8 == 0 for stride in bias.stride()[:-1])
    scores = q @ k.mT * scale + bias
    lse = torch.nn.functional.pad(scores.logsumexp(-1).nan_to_num(neginf=0), (0, -q.shape[2] % 32))
    return scores.softmax(-1) @ v, lse, None, None


@pytest.mark.parametrize("attention", [layouts.attend_with_products, layouts._attend_fused])
def test_the_gpus_attention_gives_the_same_samples(sample, monkeypatch, attention):
    expected = sample(REQUESTS, STOPPING)
    monkeypatch.setattr(layouts, "attend_partially", attention)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_efficient_attention", efficient_attention)
    # Under this budget tiles are small, and a window hides whole ones.
    for found, wanted in zip(sample(REQUESTS, STOPPING, cache_tokens=60), expected, strict=True):
        assert found.tokens == wanted.tokens
        assert found.logprob_array.tolist() == pytest.approx(wanted.logprob_array.tolist(), abs=1e-4)


@pytest.mark.parametrize("cache_tokens", [130, 10_000])
def test_replayed_graphs_give_the_same_samples_as_samples_come_and_go(sample, monkeypatch, caplog, cache_tokens):
    expected = sample(REQUESTS, STOPPING)
    pretend_graphs.install(monkeypatch)
    for found, wanted in zip(sample(REQUESTS, STOPPING, cache_tokens), expected, strict=True):
        assert found.tokens == wanted.tokens
        assert found.logprob_array.tolist() == pytest.approx(wanted.logprob_array.tolist(), abs=1e-4)
    assert pretend_graphs.Recorder.replays >= 16 and not caplog.text


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.slow_after_first_case
def test_checking_and_recording_a_graph_leave_recurrent_states_alone(tiny_model, monkeypatch, caplog, family, fails):
    pretend_graphs.install(monkeypatch, sees_only_the_last_token if fails else pretend_graphs.paged_attention)
    model, reference = both_models(tiny_model(family))
    decoder = Decoder(model, tiny.make_tokenizer(), 10_000)
    for _ in range(2):  # The second round records its graphs without checking them.
        requests = [DecodeRequest(*each) for each in REQUESTS[::2]]
        decoder.submit(requests, STOPPING)
        for request in requests:
            completion = request.result.result(0)
            expected = plain_logprobs(reference, request.prompt, completion.tokens, 0.5)
            assert completion.logprob_array.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert ("CUDA graph" in caplog.text) == fails
    assert pretend_graphs.Recorder.replays > 0 or model.expert_load


def sees_only_the_last_token(*arguments):
    return pretend_graphs.paged_attention(*arguments[:-1], window=1)


def has_no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "words"), [(sees_only_the_last_token, "disagrees"), (has_no_compiler, "C compiler")]
)
def test_the_plain_step_takes_over_from_a_faulty_graph(sample, monkeypatch, caplog, kernel, words):
    expected = sample(REQUESTS, STOPPING)
    pretend_graphs.install(monkeypatch, kernel)
    assert [each.logprob_array.tolist() for each in sample(REQUESTS, STOPPING)] == [
        each.logprob_array.tolist() for each in expected
    ]
    assert caplog.text.count(words) == 1


@pytest.mark.parametrize("fault", [sees_only_the_last_token, has_no_compiler])
def test_a_graph_that_is_first_needed_late_in_a_run_is_checked_too(sample, monkeypatch, caplog, fault):
    def faulty_for_few_rows(q, *rest):
        return (fault if len(q) == 8 else pretend_graphs.paged_attention)(q, *rest)

    expected = sample(REQUESTS[:3], Sampling(6))
    pretend_graphs.install(monkeypatch, faulty_for_few_rows)
    decoder = Decoder(sample.model, tiny.make_tokenizer(), 10_000)
    decoder.submit([DecodeRequest(*each) for each in REQUESTS], Sampling(6))
    assert pretend_graphs.Recorder.replays >= 6 and not caplog.text
    few = [DecodeRequest(*each) for each in REQUESTS[:3]]
    decoder.submit(few, Sampling(6))
    assert [request.result.result(0).logprob_array.tolist() for request in few] == [
        each.logprob_array.tolist() for each in expected
    ]
    assert caplog.text.count("CUDA graph") == 1


def test_a_prompt_whose_tokens_lie_in_more_pages_than_the_budget_has_still_runs(sample, folder):
    """Each prompt leaves the last one's path one token later, so the last has a token in every tile."""
    prompts = [[9] * shared + [3] * 12 for shared in range(1, 8)]
    completions = sample([(prompt, 0) for prompt in prompts], Sampling(3), cache_tokens=22)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = plain_logprobs(load_reference(folder), prompt, completion.tokens)
        assert completion.logprob_array.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_weights_that_are_large_enough_to_be_prepacked_give_transformers_logprobs(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen2", hidden_size=192, intermediate_size=256, spread=0.05)
    source = open_model(ModelSettings(str(folder)))
    request = DecodeRequest(PROMPTS[0], 0)
    Decoder(load_model(source, torch.device("cpu"), torch.float32), source.tokenizer, 100).submit(
        [request], Sampling(8)
    )
    completion = request.result.result(0)
    expected = plain_logprobs(load_reference(folder), PROMPTS[0], completion.tokens)
    assert completion.logprob_array.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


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
    drawn = draw_tokens(logits, (torch.arange(2000) + 0.5) / 2000, Sampling(1, temperature, top_p))
    tokens, logprobs = drawn[:, 0].long(), drawn[:, 1].float()
    counts = Counter(tokens.tolist())
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=2e-3)
    torch.testing.assert_close(logprobs, torch.log_softmax(logits[0] / temperature, 0)[tokens])


def test_a_round_waits_for_every_live_episode_and_takes_them_in_the_order_of_their_ids(sample):
    async def arrive_backwards():
        calls = []
        for number in (2, 1, 0):
            assert not engine.needs_learners(live_episodes=3)
            call = engine.sample(np.array(PROMPTS[number]), STOPPING, seed=number, episode_id=EpisodeId(0, number))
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
    assert [each.logprob_array.tolist() for each in found] == [
        each.logprob_array.tolist() for each in sample(zip(PROMPTS, range(3), strict=False), STOPPING)
    ]


@pytest.mark.parametrize("call_cost", [0, 30])
def test_prompts_that_are_read_in_many_blocks_give_transformers_logprobs(sample, folder, monkeypatch, call_cost):
    monkeypatch.setattr(layouts, "_CALL_COST", call_cost)
    reference = load_reference(folder)
    for (prompt, _), completion in zip(REQUESTS, sample(REQUESTS, STOPPING), strict=True):
        expected = plain_logprobs(reference, prompt, completion.tokens, 0.5)
        assert completion.logprob_array.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_header_is_read_by_all_queries_and_each_branch_by_its_own():
    tree = build_tree([[0] * 50 + [branch] * 20 for branch in (1, 2, 3)])
    anchors = np.array([69, 69, 109])  # No sample is below the second branch.
    tile = Tile(0, 110, 110)
    header, first, third = (slice(0, 50), slice(0, 3)), (slice(50, 70), slice(0, 2)), (slice(90, 110), slice(2, 3))
    assert blocks_of(tile, tree.subtree_end, anchors, call_cost=0) == [header, first, third]
    assert blocks_of(tile, tree.subtree_end, anchors, call_cost=20) == [(slice(0, 70), slice(0, 3)), third]
    assert blocks_of(tile, tree.subtree_end, anchors, call_cost=1000) == [(slice(0, 110), slice(0, 3))]


@pytest.mark.parametrize("vocabulary", [64, 4096], ids=["plain", "prepacked"])
def test_logits_are_not_rounded_to_bfloat16_by_the_sampler_or_the_trainer(vocabulary):
    torch.manual_seed(0)
    layer = torch.nn.Linear(32, vocabulary, bias=False).requires_grad_(False)
    layer.weight.normal_()
    hidden = 3 * torch.randn(5, 32)
    exact = hidden.bfloat16().double() @ layer.weight.bfloat16().double().T
    index = torch.arange(5)
    with torch.autocast("cpu", torch.bfloat16):
        sampled = FrozenHead([layer], torch.bfloat16)(hidden)
        trained, _ = token_logprobs(hidden, layer.weight, index, index, 1.0)
    torch.testing.assert_close(sampled.double(), exact, atol=1e-4, rtol=0)
    torch.testing.assert_close(trained.double(), exact.log_softmax(-1)[index, index], atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache_tokens", [260, 10_000])
def test_turns_whose_earlier_ones_differ_in_length_give_transformers_logprobs(sample, folder, cache_tokens):
    """What only one episode has is copied to its slot: all of it, or as much as there is room for."""
    reference = load_reference(folder)
    decoder = Decoder(sample.model, tiny.make_tokenizer(), cache_tokens)
    prompts = [[*HEADER[:10], *[number] * length] for number, length in enumerate([1, 2, 4, 25], 7)]
    for turn in range(3):
        decoder.keep_only(range(4))
        requests = [DecodeRequest(prompt, turn, 2 + number, number) for number, prompt in enumerate(prompts)]
        decoder.submit(requests, Sampling(6))
        for number, request in enumerate(requests):
            completion = request.result.result(0)
            expected = plain_logprobs(reference, request.prompt, completion.tokens)
            assert completion.logprob_array.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
            prompts[number] = [*request.prompt, *completion.tokens, 5, 6]
