"""Refuses a machine whose GPUs torch cannot use. A run would otherwise train on its CPU without a word."""

import os
import shutil
import subprocess

import torch

from open_rl.errors import InputError

# By CUDA's major version, from NVIDIA's table of minor-version compatibility.
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}
# How nvidia-smi exits where an image has it and the job has no GPU: no device, no driver, no library.
_WITHOUT_A_GPU = (6, 9, 12)
_ON_THE_CPU = 'To train on the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'


def refuse_unusable_gpus() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if torch.cuda.is_available():
        _refuse_old_gpu()
        return
    driver = _driver_version()
    # Torch counts GPUs without starting CUDA, so it may count some that it cannot use.
    if driver is None and torch.cuda.device_count() == 0:
        return
    cuda = torch.version.cuda
    if cuda is None:
        problem = f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    else:
        needed = _OLDEST_DRIVER.get(cuda.partition(".")[0], "of that CUDA's release")
        problem = (
            f"torch cannot use them. It is built for CUDA {cuda}, which needs NVIDIA driver {needed} or newer, and "
            f"the driver here is {driver or 'unknown'}. Upgrade the driver, or install a torch for an older CUDA. "
            "If the driver is new enough, check CUDA_VISIBLE_DEVICES and what nvidia-smi says"
        )
    raise InputError(f"This machine has GPUs, but {problem}. {_ON_THE_CPU}")


def _driver_version() -> str | None:
    """Returns the driver's version if it lists a GPU, or what it says if it is broken."""
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "hung"
    first_line = next(iter((answer.stdout + answer.stderr).strip().splitlines()), None)
    if answer.returncode == 0:
        return first_line
    return None if answer.returncode in _WITHOUT_A_GPU else f"broken ({first_line})"


def _refuse_old_gpu() -> None:
    """Refuses a GPU that is older than all of torch's kernels. CUDA would start, and fail only at the first one."""
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    major, minor = torch.cuda.get_device_capability()
    if built_for and 10 * major + minor < min(built_for):
        raise InputError(
            f"This machine's GPU has compute capability {major}.{minor}, and torch {torch.__version__} needs "
            f"{min(built_for) / 10} or more. Install a torch for an older CUDA, or use a newer GPU. {_ON_THE_CPU}"
        )
