"""The pool, the reply reader and the weight sync, against servers that speak vLLM's routes and hold no model."""

import asyncio
import contextlib
import threading
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig

from open_rl import InputError, RunError
from open_rl.engines.interface import EpisodeId
from open_rl.engines.rounding import rounded_without_bias
from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm import pool, sync
from open_rl.engines.vllm.server import Requirements
from open_rl.engines.vllm.start import connect, running_servers
from open_rl.engines.vllm.transfer import TransferGroup
from open_rl.model.architecture import build_transformer
from open_rl.model.weights import hf_weights
from open_rl.processes.halt import Halt
from open_rl.processes.network import open_store
from open_rl.stored.folder import RunFolder
from open_rl.types import Sampling
from tests import tiny
from tests.simulated_vllm import SimulatedEngine, reply_of
from tests.support import wait_until

CONFIG = SimpleNamespace(model_type="llama", num_key_value_heads=1, tie_word_embeddings=False)
BUCKET_BYTES = sync._BUCKET_BYTES
TWO_NODES = ["127.0.0.1", "127.0.0.1", "127.0.0.1", "127.0.0.2"]


def weights_of(version):
    return {f"w{number}": torch.arange(40.0) * (version + 1) / (number + 3) for number in range(6)}


def bit_sums(version, dtype=torch.bfloat16):
    bits = {2: torch.int16, 4: torch.int32}[dtype.itemsize]
    return {name: sum(value.to(dtype).view(bits).tolist()) for name, value in weights_of(version).items()}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(sync, "_BUCKET_BYTES", 160)

    def start(servers, timeout=60, device="cpu", config=CONFIG, **required):
        for server in servers:
            stack.callback(server.close)
        settings = EngineSettings(vllm_server_urls=[s.url for s in servers], vllm_timeout=timeout, vllm_max_restarts=0)
        halt, gathered = Halt(), []
        parts = (
            Requirements(config, 99, 1.0, **required),
            settings,
            tiny.make_tokenizer(),
            RunFolder(tmp_path),
            torch.device(device),
        )
        engine = connect(running_servers(settings), *parts, halt, stack)

        def load(version):
            """Returns the dtype of each gathering."""

            def weights(dtype):
                gathered.append(dtype)
                return ((name, value.to(dtype)) for name, value in weights_of(version).items())

            gathered.clear()
            engine.load_weights(weights, version)
            assert halt.cause is None
            return gathered

        return engine, load

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def broadcasts(monkeypatch):
    """The bytes of each broadcast that the trainer begins. The servers make theirs in this process too."""
    sizes, start_broadcast = [], TransferGroup.start_broadcast

    def counting(group, bucket):
        if group._group.rank() == 0 and len(bucket) > 1:
            sizes.append(bucket.nbytes)
        return start_broadcast(group, bucket)

    monkeypatch.setattr(TransferGroup, "start_broadcast", counting)
    return sizes


def test_weights_are_gathered_in_the_engines_dtype_and_sent_once_for_each_node(start, broadcasts):
    servers = [SimulatedEngine(address=address) for address in TWO_NODES]
    _, load = start(servers)
    for version in (0, 1):
        broadcasts.clear()
        assert load(version) == [torch.bfloat16] and sum(broadcasts) == 2 * (6 * 40 * 2)
        assert all(server.checksums == bit_sums(version) and not server.is_paused for server in servers)
    assert all(server.calls.count("/init_weight_transfer_engine") == 1 for server in servers)


def test_engines_of_different_dtypes_each_get_their_own_rounding(start):
    servers = [SimulatedEngine(dtype=dtype) for dtype in ("bfloat16", "float16")]
    assert start(servers)[1](0) == [torch.float32]
    assert [server.checksums for server in servers] == [bit_sums(0), bit_sums(0, torch.float16)]


@pytest.mark.parametrize(
    ("fault", "route"),
    [
        ("dies", "/init_weight_transfer_engine"),
        ("dies", "/start_weight_update"),
        ("dies", "/update_weights"),
        ("hangs", "/update_weights"),
    ],
)
@pytest.mark.slow_after_first_case
def test_an_engine_that_fails_in_a_sync_costs_the_others_of_its_node_nothing(start, broadcasts, fault, route):
    async def fail(called):
        if called == route:
            await (failing.die() if fault == "dies" else asyncio.Event().wait())

    servers = [SimulatedEngine(address=address) for address in TWO_NODES]
    failing, others = servers[1], [servers[0], *servers[2:]]
    failing.fault = fail
    engine, load = start(servers, timeout=2)
    for version in (0, 1):
        broadcasts.clear()
        load(version)
        assert all(server.checksums == bit_sums(version) and not server.is_paused for server in others)
        assert [server.url for server in engine.pool.having("live")] == [server.url for server in others]
    assert sum(broadcasts) == 2 * (6 * 40 * 2)
    # A server with half of the new weights must not sample.
    calls = servers[0].calls
    assert calls.index("/resume") > calls.index("/finish_weight_update")


def test_float32_weights_can_be_rounded_without_bias_for_an_engine(start):
    server = SimulatedEngine()
    assert start([server], rounds_without_bias=True)[1](0) == [torch.float32]
    rounded = {name: rounded_without_bias(value).view(torch.int16) for name, value in weights_of(0).items()}
    assert server.checksums == {name: sum(bits.tolist()) for name, bits in rounded.items()} != bit_sums(0)


def test_an_engine_with_fp8_weights_proves_what_it_received(start):
    def receive_one_wrong(shapes):
        receive(shapes)
        server._incoming["w5"] = 0

    server = SimulatedEngine()
    server.quantization = "fp8_per_channel"
    engine, load = start([server])
    assert load(0) == [torch.bfloat16] and engine.dtypes == {"fp8"}
    receive, server._receive = server._receive, receive_one_wrong
    engine.load_weights(lambda dtype: iter(weights_of(1).items()), 1)
    assert "checksums of 1 parameters differ from those sent, such as w5" in str(engine.halt.cause)
    server = SimulatedEngine()
    server.quantization = "awq"
    with pytest.raises(InputError, match="covers only FP8"):
        start([server])


def test_a_group_that_cannot_connect_gives_the_librarys_cause(monkeypatch):
    def fail(group, bucket):
        raise RuntimeError("NCCL error in: ProcessGroupNCCL.cpp\nLast error:\nCuda failure 'invalid device ordinal'")

    monkeypatch.setattr(TransferGroup, "broadcast", fail)
    store = open_store("127.0.0.1", ("127.0.0.1", 0), timedelta(seconds=60))
    with pytest.raises(RuntimeError, match=r"did not connect: NCCL error .* 'invalid device ordinal'$"):
        TransferGroup(store, 0, 1, torch.device("cpu"), 60)


@pytest.mark.parametrize("failing_end", ["trainer", "engine"])
def test_where_nccl_fails_the_weights_go_over_gloo(start, broadcasts, monkeypatch, caplog, failing_end):
    def group_without_nccl(store, rank, size, device, seconds):
        if device.type == "cpu":
            return TransferGroup(store, rank, size, device, seconds)
        if failing_end == "trainer":
            raise RuntimeError("NCCL error: the trainer has no NCCL")
        return SimpleNamespace(close=lambda: None)

    monkeypatch.setattr(sync, "TransferGroup", group_without_nccl)
    servers = [SimulatedEngine(device="cuda") for _ in range(2)]
    engine, load = start(servers, device="cuda")
    for version in (0, 1):
        broadcasts.clear()
        load(version)
        assert all(server.checksums == bit_sums(version) for server in servers) and len(engine.pool.having("live")) == 2
    assert sum(broadcasts) == 6 * 40 * 2  # They share one transfer again.
    assert caplog.text.count("over gloo") == 1 and f"the {failing_end} has no NCCL" in caplog.text


def test_a_bucket_is_gathered_while_the_engine_loads_the_one_before(start):
    """Here an engine ends its loading only once the trainer has gathered more."""
    server, gathered_all, overlapped = SimulatedEngine(), threading.Event(), []
    receive = server._receive

    def load_slowly(shapes):
        receive(shapes)
        if "w2" in shapes:
            overlapped.append(gathered_all.wait(10))

    def weights(dtype):
        yield from ((name, value.to(dtype)) for name, value in weights_of(0).items())
        gathered_all.set()

    server._receive = load_slowly
    start([server])[0].load_weights(weights, 0)
    assert overlapped == [True] and server.checksums == bit_sums(0)


def test_the_host_waits_once_a_bucket_in_a_sync_of_qwen3_30b_a3bs_shape(start, monkeypatch):
    """The weights are on the meta device, where any other read of a value would raise."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = Qwen3MoeConfig(**sizes, head_dim=128, num_experts=128, moe_intermediate_size=768, vocab_size=151_936)
    model, server, waits = build_transformer(config, torch.bfloat16), SimulatedEngine(), Counter()
    group = SimpleNamespace(device=torch.device("meta"), close=lambda: None)
    group.start_broadcast = lambda bucket: lambda: waits.update(["broadcast"])
    server._join = lambda **meeting: None
    server._receive = lambda shapes: server._incoming.update(dict.fromkeys(shapes, 0))
    engine, _ = start([server], config=config)
    monkeypatch.setattr(sync, "_BUCKET_BYTES", BUCKET_BYTES)
    monkeypatch.setattr(sync, "TransferGroup", lambda *meeting: group)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: waits.update(["read"]) or [0] * len(tensor))
    engine.load_weights(lambda dtype: hf_weights(model, dtype), 0)
    assert server.version and len(server.checksums) == 48 * 11 + 3
    assert waits == {"broadcast": server.calls.count("/update_weights"), "read": 1} and waits["broadcast"] == 99


def echo(body):
    return reply_of([*body["token_ids"], 3 + body["sampling_params"]["seed"]], [-0.25, -0.1])


def sample_groups(engine, groups, size):
    async def sample():
        ids = [EpisodeId(group, number) for group in range(groups) for number in range(size)]
        calls = (engine.sample(np.array([13 + s.group]), Sampling(2), seed=s.sample, episode_id=s) for s in ids)
        return await asyncio.wait_for(asyncio.gather(*calls), 100)

    return asyncio.run(sample())


def test_a_group_stays_on_one_server_and_a_lost_servers_requests_go_to_the_others(start, monkeypatch):
    def noting(number):
        return lambda body: asked[number].update(body["token_ids"]) or echo(body)

    async def die_at_a_sample(route):
        if route.endswith("generate"):
            await servers[0].die()

    monkeypatch.setattr(pool, "_MAX_LOAD", 4)
    asked = [Counter(), Counter()]
    servers = [SimulatedEngine(noting(number)) for number in range(2)]
    engine, load = start(servers)
    load(0)
    expected = [letter + digit for letter in "abcdefgh" for digit in "012"]
    completions = sample_groups(engine, 8, 3)
    assert [each.text for each in completions] == expected
    assert completions[0].tokens == [13, 3] and completions[0].logprob_array.tolist() == pytest.approx([-0.25, -0.1])
    assert all(set(counts.values()) == {3} for counts in asked)

    servers[0].fault = die_at_a_sample
    assert [each.text for each in sample_groups(engine, 8, 3)] == expected


def test_a_request_that_is_cancelled_just_as_it_gets_an_engine_leaves_no_load(start):
    """With a load and nothing to compute, a healthy engine would be given up as stuck."""
    engine, _ = start([SimulatedEngine(echo)])
    (server,) = engine.pool.servers

    async def cancel_before_it_wakes():
        request = asyncio.create_task(engine.pool.sample(np.array([3]), Sampling(4), seed=0, group=0))
        await asyncio.sleep(0)  # It waits in the queue, since the engine has no weights yet.
        server.state = "live"
        engine.pool._place_queued()
        assert server.load == 1
        request.cancel()
        await asyncio.wait([request])
        assert request.cancelled()

    engine.pool.run(cancel_before_it_wakes()).result()
    assert server.load == 0


def test_an_engine_counts_as_idle_only_while_it_has_no_request(start):
    async def take_long(route):
        if route.endswith("generate"):
            before = engine.pool.servers[0].idle_seconds
            await asyncio.sleep(3 * pool._POLL_SECONDS)
            while_busy.append(engine.pool.servers[0].idle_seconds - before)

    server, while_busy = SimulatedEngine(echo), []
    engine, load = start([server])
    load(0)
    wait_until(lambda: engine.pool.servers[0].idle_seconds, seconds=20)
    server.fault = take_long
    sample_groups(engine, 1, 1)
    assert while_busy == [0]


def test_a_connection_is_kept_and_one_that_the_server_closes_is_not_its_death(start):
    async def close_it_once(route):
        server.fault = None
        server.connection.abort()
        raise asyncio.CancelledError

    server = SimulatedEngine(echo)
    engine, load = start([server])
    load(0)
    for _ in range(2):
        sample_groups(engine, 1, 1)
    server.fault = close_it_once
    assert sample_groups(engine, 1, 1)[0].text == "a0"
    first, second, third = server.peers
    assert first == second != third and engine.pool.having("live")


def test_an_unreadable_reply_and_the_readers_death_are_errors_and_no_hang(start):
    server = SimulatedEngine(lambda body: b'{"choices": []}')
    engine, load = start([server])
    load(0)
    with pytest.raises(RunError, match="sent a sample that cannot be read"):
        sample_groups(engine, 1, 1)
    server.answer = lambda body: engine.pool.readers[0].child.process.kill() or echo(body)
    for _ in range(2):
        with pytest.raises(RunError, match="reads vLLM's replies ended with status -9"):
            sample_groups(engine, 1, 1)
