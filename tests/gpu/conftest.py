"""Checks for any GPU. They need no files and no network. Without a GPU they run on the CPU, on shorter rows."""

import functools

import pytest
import torch

from tests.gpu import checks


def pytest_report_collectionfinish():
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, at toy size: no GPU is checked"
    return f"torch {torch.__version__} on {where}"


@pytest.fixture(scope="session")
def device():
    from open_rl.devices.device import default_device
    from open_rl.devices.gpus import refuse_unusable_gpus

    refuse_unusable_gpus()
    return default_device()


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: checks.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def no_fallback_from_graphs(caplog):
    """The plain step would take over from a faulty graph, and give the right result."""
    from open_rl.model.compiler import forget_compiled

    forget_compiled()  # As a run does. The variants of all tests' models together would pass the limit.
    yield
    assert not [record.message for record in caplog.get_records("call") if "CUDA graph" in record.message]


@pytest.fixture
def fit(whole_fit):
    return whole_fit
