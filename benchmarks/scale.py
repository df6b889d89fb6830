"""What our own code costs at the size of a cluster's run. The real producer and packer are fed by simulated engines.

python -m benchmarks.scale [batch] [episodes] [queue] [sync] [tail] [workers]

It needs two cores. The training thread gets the first, and everything else the second.
"""

import argparse
import contextlib
import dataclasses
import gc
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from datetime import timedelta
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import psutil
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoTokenizer

from benchmarks import episodes as tool_loop
from benchmarks.tail import tail
from benchmarks.worker_memory import workers
from benchmarks.workloads import MODEL
from open_rl.algorithms.averaging import with_weights
from open_rl.algorithms.estimators import choose_estimator
from open_rl.algorithms.settings import AlgorithmSettings
from open_rl.callbacks.traces import Trace
from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.server import Requirements
from open_rl.engines.vllm.start import connect, running_servers
from open_rl.engines.vllm.transfer import TransferGroup
from open_rl.learner.learner import check_datum, shares_by_rank
from open_rl.learner.packer import CostModel, Packer
from open_rl.model.architecture import build_transformer
from open_rl.model.tree import build_tree
from open_rl.model.weights import hf_weights
from open_rl.processes.halt import Halt
from open_rl.processes.network import LOOPBACK, open_store
from open_rl.processes.ranks import receive, send
from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.folder import RunFolder
from open_rl.tasks.producer import Producer
from open_rl.tasks.queue import GroupQueue
from open_rl.tasks.sampler import Sampler
from open_rl.tasks.settings import RolloutSettings
from open_rl.training.loader import RolloutLoader
from open_rl.types import Sampling
from tests.made_up_tasks import made_up_task, running
from tests.simulated_vllm import SimulatedEngine, reply_of

RANKS, GROUP, LENGTH, PROMPT_LENGTH = 64, 16, 8192, 200
QWEN3_4B = AutoConfig.for_model(
    "qwen3",
    vocab_size=151_936,
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
)
FIRST_CORE, SECOND_CORE = sorted(os.sched_getaffinity(0))[:2] if __name__ == "__main__" else (0, 0)
SPAWN = multiprocessing.get_context("spawn")


def prose():
    """Tokens of real text, so that decoding and the text's memory are as in a run. This project's docs serve."""
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    return AutoTokenizer.from_pretrained(MODEL).encode("".join(page.read_text() for page in pages), verbose=False)


def answers_of(length):
    tokens, random = prose(), np.random.default_rng(0)
    replies = []
    for start in random.integers(len(tokens) - length, size=256):
        logprobs = -random.exponential(0.5, length).astype(np.float32)
        replies.append(reply_of(tokens[start : start + length], logprobs.tolist()))
    return replies


def serve(addresses, length, replies, urls):
    """Runs the engines, in a process of their own."""
    replies = replies or answers_of(length)

    def answer(body):
        return replies[body["sampling_params"]["seed"] % len(replies)]

    urls.put([SimulatedEngine(answer, address=address).url for address in addresses])
    threading.Event().wait()


def start_process(stack, target, *arguments):
    process = SPAWN.Process(target=target, args=arguments, daemon=True)
    process.start()
    stack.callback(process.kill)


def start_engine(stack, addresses, length, replies=None):
    urls = SPAWN.Queue()
    start_process(stack, serve, addresses, length, replies, urls)
    settings = EngineSettings(vllm_server_urls=urls.get(), vllm_timeout=600)
    folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    required, tokenizer = Requirements(QWEN3_4B, length, 1.0), AutoTokenizer.from_pretrained(MODEL)
    return connect(running_servers(settings), required, settings, tokenizer, folder, torch.device("cpu"), Halt(), stack)


def reward(solution_str):
    return len(solution_str) % 7


def start_producer(stack, length, replies=None, environment=None):
    engine = start_engine(stack, [LOOPBACK] * 4, length, replies)
    engine.pool.mark_live(engine.pool.servers)  # They need no weights.
    task = running(stack, reward, 1)
    task = task._replace(environment=environment or task.environment)
    return stack.enter_context(contextlib.closing(Producer(engine, {"default": task}, seed=0)))


def make_task(settings, count):
    random = np.random.default_rng(1)
    return made_up_task(settings, range(count), tokens_of=lambda _: random.integers(10, 49_000, PROMPT_LENGTH).tolist())


def make_loader(producer, samples, folder, async_steps=1, sampling=None):
    """One step is sampled ahead. Returns once the first step has been taken, with the second under way."""
    prompts = samples // GROUP
    settings = RolloutSettings(prompts, GROUP, LENGTH, async_steps=async_steps)
    task = make_task(settings, 2 * prompts)
    queue = GroupQueue([dataclasses.replace(task, sampling=sampling or task.sampling)], 0, 2, Stopwatch())
    sampler, algorithm = Sampler(producer.engine, Halt(), producer), AlgorithmSettings()
    return RolloutLoader(queue, sampler, algorithm, [choose_estimator(algorithm)], Stopwatch(), folder, None)


async def begin(producer, groups, sampling):
    prompts = make_task(RolloutSettings(), groups).prompts
    return producer.start([(0, each) for each in prompts], GROUP, sampling, 0)


def sample(producer, samples, sampling=None):
    """Returns the future of so many scored samples, in groups."""

    async def job():
        return await producer.collect(
            await begin(producer, samples // GROUP, sampling or Sampling(LENGTH)), Stopwatch()
        )

    return producer.run(job())


@contextlib.contextmanager
def on_the_first_core():
    os.sched_setaffinity(0, [FIRST_CORE])  # This thread alone.
    try:
        yield
    finally:
        os.sched_setaffinity(0, [SECOND_CORE])


def in_other_threads():
    """The CPU-seconds that this process has used beside this thread."""
    return time.process_time() - time.thread_time()


def not_held_up():
    """The seconds for which this thread has run, or has waited for a core that another program had."""
    return time.thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def small_operations(is_over):
    """Does them until it is over. Returns their rate, the seconds that this thread was held up, and all seconds."""
    tensor, count = torch.zeros(8), 0
    with on_the_first_core():
        started, own_time = time.perf_counter(), not_held_up()
        while not is_over():
            for _ in range(1000):
                tensor.add_(1)
            count += 1000
        seconds = time.perf_counter() - started
        return count / seconds, seconds - (not_held_up() - own_time), seconds


def undisturbed_rate():
    """The second core is kept busy here too, since the two may share their hardware."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        deadline = time.monotonic() + 2
        rate, _, _ = small_operations(lambda: time.monotonic() > deadline)
        busy.kill()
    return rate


def reading(producer, samples):
    """Three batches in a row, all of which are kept."""
    processes = [psutil.Process(), *(psutil.Process(each.child.process.pid) for each in producer.engine.pool.readers)]
    held, rates = [], []
    for _ in range(3):
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        held.append(sample(producer, samples).result())
        rates.append(samples * LENGTH / (sum(sum(process.cpu_times()[:2]) for process in processes) - before))
    print(
        "  Reading replies, as three batches pile up:",
        ", ".join(f"{rate:,.0f}" for rate in rates),
        "tokens a CPU-second",
    )


def disturbance(producer, samples):
    """A shared machine's speed drifts, so this takes turns, and also gives a share that does not depend on speed."""
    ratios, shares = [], []
    for _ in range(3):
        usual = undisturbed_rate()
        rate, held_up, seconds = small_operations(sample(producer, samples).done)
        ratios.append(usual / rate)
        shares.append(held_up / seconds)
    print(f"  Small torch operations while replies pour in: {median(ratios):.2f} times as long,", end=" ")
    print(f"and held up for {median(shares):.1%} of the time")


def memory(producer, samples, folder):
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / (samples * LENGTH)

    loader = make_loader(producer, samples, folder, async_steps=0)
    tracemalloc.start()
    batch = next(iter(loader))
    for_the_batch = held()
    data = with_weights(batch.to_data(), "token")
    print(f"  Memory on the first rank: {for_the_batch:.1f} bytes a token, and {held():.1f} with its {len(data)} data")
    tracemalloc.stop()


def receive_for_ever(port):
    """Stands in for the other 63 ranks."""
    dist.init_process_group("gloo", store=dist.TCPStore(LOOPBACK, port), rank=1, world_size=2)
    while True:
        receive(0)


def wait_until_scored(producer):
    """Returns once no episode is under way, and the last rewards have left this process idle."""
    while True:
        before = time.process_time()
        time.sleep(2)
        if not producer._live_episodes() and time.process_time() - before < 0.02:
            return


def waiting(producer, samples, folder, stack, sampling=None):
    """A step whose samples are all there, from asking for its batch to the first row's tree, and its trace."""
    batches = iter(make_loader(producer, samples, folder, sampling=sampling))
    next(batches)
    wait_until_scored(producer)
    seconds, cpu_seconds = Stopwatch(), []

    @contextlib.contextmanager
    def measure(name):
        started = time.process_time()
        with seconds.measure(name):
            yield
        cpu_seconds.append(time.process_time() - started)

    with on_the_first_core(), measure("batch"):
        batch = next(batches)
    store = open_store(LOOPBACK, (LOOPBACK, 0), timedelta(minutes=5))
    stack.callback(dist.destroy_process_group)
    start_process(stack, receive_for_ever, store.port)
    dist.init_process_group("gloo", store=store, rank=0, world_size=2)
    send(None, 1)
    with on_the_first_core(), measure("packing"):
        batch.freeze()
        data = with_weights(batch.to_data(), "token")
        for index, datum in enumerate(data):
            check_datum(datum, index, QWEN3_4B.vocab_size, "weights")
        shares = shares_by_rank(data, Packer(PROMPT_LENGTH + LENGTH, RANKS, CostModel.of(QWEN3_4B)))
        build_tree([datum.tokens for datum in shares[0][0].values()])
    with on_the_first_core(), measure("sending"):
        for share in shares[1:]:
            send(share, 1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with on_the_first_core(), measure("traces"):
        trace = Trace(folder / "trace.jsonl", batch, tokenizer)
    with measure("traces"):
        trace.write_ahead()
    # Small operations stand in for the training, until the trace is there. The time that they lose counts too.
    started = in_other_threads()
    _, held_up, _ = small_operations(lambda: (folder / ".ahead.jsonl").exists())
    cpu_seconds.append(in_other_threads() - started)
    with on_the_first_core(), measure("traces"):
        trace.finish()
    parts = seconds.lap()
    parts["traces"] += held_up
    print(f"  Learners kept waiting: {sum(parts.values()):.2f} s (", end="")
    print(", ".join(f"{name} {value:.2f}" for name, value in parts.items()) + ")", end=", ")
    print(f"with {sum(cpu_seconds):.2f} CPU-seconds of the trainer's process")
    sent = [len(pickle.dumps(share)) for share in shares]
    print(f"  Sent to one of {RANKS} ranks: at most {max(sent) / 2**20:.2f} MiB,", end=" ")
    print(
        f"which is {sum(sent) / sum(len(datum.targets) for datum in data):.1f} bytes for each of its own tokens;",
        end=" ",
    )
    print(f"a copy of the groups, if asked for, {len(pickle.dumps(batch['groups'])) / 2**20:.0f} MiB")


def batch():
    for samples in (128, 1280):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            producer = start_producer(stack, LENGTH)
            sample(producer, GROUP).result()  # The reader has started by then.
            print(f"{samples} samples of {LENGTH} tokens:")
            reading(producer, samples)
            disturbance(producer, samples)
            memory(producer, samples, folder)
            waiting(producer, samples, folder, stack)


def trace_bytes(turns):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        loader = make_loader(start_playing(stack, turns, GROUP), GROUP, folder, 0, tool_loop.sampling())
        batch = next(iter(loader))
        assert all(len(sample.turns) == turns for group in batch["groups"] for sample in group.samples)
        batch.freeze()
        Trace(folder / "trace.jsonl", batch, AutoTokenizer.from_pretrained(MODEL)).finish()
        return (folder / "trace.jsonl").stat().st_size / GROUP


def start_playing(stack, turns, samples_under_way):
    environment = tool_loop.start_tool_loop(stack, turns, samples_under_way)
    return start_producer(stack, tool_loop.RESPONSE_LENGTH, tool_loop.replies(prose()), environment)


def playing(producer, samples, turns):
    """What the trainer's process does for episodes that are played while it trains."""
    sampling = tool_loop.sampling()
    started = in_other_threads()
    job = sample(producer, samples, sampling)
    _, held_up, seconds = small_operations(job.done)
    cpu_seconds = in_other_threads() - started
    assert all(len(sample.turns) == turns for group in job.result() for sample in group.samples)
    print(f"  Playing them as fast as one core can takes {seconds:.0f} s. The trainer's process uses", end=" ")
    print(f"{cpu_seconds / (samples * turns) * 1000:.2f} CPU-ms a turn,", end=" ")
    print(f"and a training thread beside it is held up for {held_up:.1f} s")


def episodes():
    short, long = trace_bytes(5), trace_bytes(50)
    print(f"The trace of an episode of 50 turns has {long / 1024:.0f} KiB, {long / short:.1f} times that of 5 turns")
    samples, turns = 1024, 20
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        producer = start_playing(stack, turns, 2 * samples)
        print(f"{samples} episodes of {turns} turns of {tool_loop.TURN_TOKENS} tokens, each with a call:")
        waiting(producer, samples, folder, stack, tool_loop.sampling())
        playing(producer, samples, turns)


def queue():
    """Answers of 8 tokens, so that the time is that of handling requests."""
    for queued in (160, 640, 2560):
        with contextlib.ExitStack() as stack:
            producer = start_producer(stack, 8)
            pool = producer.engine.pool
            sample(producer, GROUP).result()
            for server in pool.servers:
                pool.run(server.call("/pause")).result()
            pending = producer.run(begin(producer, queued, Sampling(8))).result()
            time.sleep(5)  # The requests reach their queues.
            started = time.process_time()
            for server in pool.servers:
                pool.run(server.call("/resume")).result()
            producer.run(producer.collect(pending[:100], Stopwatch())).result()
            seconds = time.process_time() - started
            done = sum(all(episode.done() for episode in group.episodes) for group in pending)
            print(f"With {queued} groups queued, 100 take {seconds * 100 / done:.2f} s of the trainer's process")


def sync():
    """Weights of Qwen3-4B's shapes, all zero, go through gloo to two nodes of two engines."""
    model, gathered, sent = build_transformer(QWEN3_4B, torch.bfloat16), [], []
    start_broadcast = TransferGroup.start_broadcast

    def weights(dtype):
        gathered.append(dtype)
        return ((name, torch.zeros_like(tensor, device="cpu")) for name, tensor in hf_weights(model, dtype))

    def counting(group, bucket):
        sent.append(bucket.nbytes)
        return start_broadcast(group, bucket)

    with contextlib.ExitStack() as stack, mock.patch.object(TransferGroup, "start_broadcast", counting):
        engine = start_engine(stack, ["127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.2"], 8)
        engine.load_weights(weights, 0)
        assert len(engine.pool.having("live")) == 4
    buckets = [size for size in sent if size > 4]  # A new group is greeted with one number.
    size = sum(parameter.numel() for parameter in model.parameters()) * gathered[0].itemsize
    print(
        f"A sync of Qwen3-4B's shape to 2 nodes of 2 engines: {len(buckets) // 2} rounds, gathered in",
        *gathered,
        end="",
    )
    print(f", and {sum(buckets) / size:.2f} copies of {size / 2**30:.1f} GiB broadcast")


MEASUREMENTS = {each.__name__: each for each in (batch, episodes, queue, sync, tail, workers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MEASUREMENTS))
    logging.getLogger("open_rl").setLevel(logging.ERROR)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [SECOND_CORE])  # New threads and processes inherit this.
    for name in parser.parse_args().names:
        MEASUREMENTS[name]()
