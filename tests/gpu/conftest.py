import pytest
import torch


def pytest_report_collectionfinish():
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, at toy size: no GPU is checked"
    return f"torch {torch.__version__} on {where}"


@pytest.fixture(scope="session")
def device():
    from open_rl.startup.gpus import refuse_unusable_gpus
    from open_rl.support.device import default_device

    refuse_unusable_gpus()
    return default_device()
