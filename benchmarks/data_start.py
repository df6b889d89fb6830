"""How long `open-rl train` takes until it samples from a large file, the first time and once cached, and its memory.

python -m benchmarks.data_start --rows 1000000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CALLBACK = """
import resource, time
from olmo_core.train.callbacks import Callback

class Stamp(Callback):
    def pre_load_batch(self):
        print("sampling", time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
"""


def write_rows(path, count):
    with path.open("w") as file:
        for n in range(count):
            question = f"A farm has {n} hens and buys {n % 97} more. How many hens does it have now?"
            file.write(json.dumps({"question": question, "answer": f"#### {n + n % 97}"}) + "\n")


def start(folder, label):
    (folder / "stamp.py").write_text(CALLBACK)
    callbacks = {"stamp": {"class": f"{folder}/stamp.py:Stamp"}, "checkpointer": None, "hf_export": None, "eval": None}
    with tempfile.TemporaryDirectory() as output:
        flags = {"dataset_mixer_list": folder / "rows.jsonl", "output_dir": output, "callbacks": json.dumps(callbacks)}
        flags |= {"num_training_steps": 1, "num_unique_prompts_rollout": 1, "response_length": 1}
        command = [sys.executable, "-m", "open_rl", "train", "quickstart"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        started = time.time()
        done = subprocess.run(command, env={**os.environ, "OPEN_RL_CACHE": str(folder)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    _, stamp, peak = next(line for line in done.stdout.splitlines() if line.startswith("sampling")).split()
    print(f"{label}: {float(stamp) - started:.1f} s, peak memory {int(peak) / 2**20:.2f} GiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="Keeps the rows and their cache for the next time.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        if not (folder / "rows.jsonl").exists():
            folder.mkdir(exist_ok=True)
            write_rows(folder / "rows.jsonl", options.rows)
            start(folder, "first")
        start(folder, "cached")
