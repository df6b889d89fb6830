import functools
import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "DO_NOT_TRACK": "1",
    "TINKER_BASE_URL": "http://127.0.0.1:9",  # Unset, it is the hosted service.
    "TINKER_API_KEY": "tml-for-tests",
    "TINKER_TELEMETRY": "0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # Tiny models gain nothing from more, and tests run several processes.
}
os.environ.update(QUIET)

import pytest

import open_rl

TESTS = Path(__file__).parent


def pytest_configure(config):
    """Hides the GPUs from all tests but theirs. Nothing above may import torch, which reads this once."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` reads its own folder alone, since a GPU host may lack what other tests import."""
    if config.option.markexpr == "gpu":
        return not collection_path.is_relative_to(TESTS / "gpu") and collection_path != TESTS
    # Each of these files needs a process of its own, which `make test-gpu-emulated` gives it.
    return True if collection_path == TESTS / "emulated" else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses among them.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first_case"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    import datasets

    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")
    os.environ["OPEN_RL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cheap_garbage_collection():
    """The Trainer collects garbage after each run, and need not go through all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def short_pauses():
    """No test's outage ends with time, so waiting between tries would only slow it down."""
    from open_rl.processes.retrying import PAUSES

    PAUSES[:] = [pause / 50 for pause in PAUSES]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny

    return functools.cache(lambda family="llama": tiny.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def base_settings(tiny_model, tmp_path_factory):
    from tests import tiny

    data = tmp_path_factory.mktemp("data")
    return {
        "model_name_or_path": tiny_model(),
        "dataset_mixer_list": [tiny.write_rows(data / "train.jsonl", tiny.questions(range(10)))],
        "reward_fn": f"{TESTS}/toy_rewards.py:varied",
        "num_training_steps": 3,
        "num_unique_prompts_rollout": 3,
        "num_samples_per_prompt_rollout": 4,
        "response_length": 12,
        "learning_rate": 1e-2,
        "save_traces": True,
    }


@pytest.fixture(scope="session")
def eval_data(tmp_path_factory):
    from tests import tiny

    return [tiny.write_rows(tmp_path_factory.mktemp("data") / "held_out.jsonl", tiny.questions(range(20, 25)))]


@pytest.fixture
def whole_fit(base_settings, tmp_path):
    """Trains a tiny model, in a new folder unless `output_dir` is given."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())
    return lambda *config, **settings: open_rl.fit(
        *config, **{**base_settings, "output_dir": next(folders), **settings}
    )


@pytest.fixture
def fit(whole_fit):
    """Most tests are about neither the reward's workers nor the report."""
    from tests.support import lean

    return lean(whole_fit)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, output and errors."""
    from open_rl.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def start_nodes(tmp_path):
    """Starts a Beaker task's replicas on loopback, with Beaker's variables and empty home and working folders."""
    started = []

    def start(task):
        for rank in range(task["replicas"]):
            home = tmp_path / f"machine{len(started)}"
            home.mkdir()
            env = {name: os.environ[name] for name in QUIET} | {"HOME": str(home), "HF_HUB_OFFLINE": "1"}
            env["CUDA_VISIBLE_DEVICES"] = ""
            env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(TESTS.parent)}
            env |= {variable["name"]: variable["value"] for variable in task["envVars"]}
            env |= {"BEAKER_REPLICA_RANK": str(rank), "BEAKER_REPLICA_COUNT": str(task["replicas"])}
            env["BEAKER_LEADER_REPLICA_HOSTNAME"] = "127.0.0.1"
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen(task["command"], cwd=home, env=env, **pipes))
        return started[-task["replicas"] :]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def talker_model(tmp_path_factory):
    from tests import talker

    return talker.save_talker(tmp_path_factory.mktemp("talker"))
