"""The image is never built here, so its files are checked against what the project and vLLM ask for."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

PINS = dict(re.findall(r"^([\w.-]+)==(\S+)$", (ROOT / "requirements-image.txt").read_text(), re.M))


def test_the_image_has_what_training_and_serving_need():
    """It is installed without dependencies, so nothing else would bring a missing package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name] for name in ("vllm", "hybrid", "server", "beaker", "wandb")]
    for requirement in (Requirement(line) for lines in [project["dependencies"], *extras] for line in lines):
        assert PINS[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_image_has_the_compiler_of_torchs_cuda_for_flashinfer():
    base = re.search(r"^FROM nvidia/cuda:(\d+\.\d+)\.\d+-devel-", (ROOT / "Dockerfile").read_text(), re.M)
    assert base and PINS["nvidia-cuda-runtime"].startswith(f"{base[1]}.") and "ninja" in PINS
