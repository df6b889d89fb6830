import json
import os
import subprocess
from pathlib import Path

from tests.support import ROOT, same_weights

LIBRARIES = ROOT / ".venv" / "libraries"


def python_of(library):
    return str(LIBRARIES / library / "bin" / "python")


def run_alone(library, job):
    """Has the library play episodes again, with none of our code."""
    script = Path(__file__).with_name(f"alone_with_{library}.py")
    path = f"{LIBRARIES / library / 'bin'}{os.pathsep}{os.environ['PATH']}"
    ended = subprocess.run(
        [python_of(library), script],
        input=json.dumps(job),
        capture_output=True,
        text=True,
        env={**os.environ, "PATH": path},
        timeout=600,
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


def turns_in(sample):
    return [message for message in sample["conversation"] if message["role"] == "assistant"]


def has_learned(result, model):
    return result.metrics["optim/grad_norm"] > 0 and not same_weights(model, result.output_dir / "hf")
