"""How long a large file takes to start, the first time and once cached, and how much memory that needs.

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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            for n in range(rows):
                question = f"A farm has {n} hens and buys {n % 97} more. How many hens does it have now?"
                file.write(json.dumps({"question": question, "answer": f"#### {n + n % 97}"}) + "\n")
        command = [sys.executable, "-m", "open_rl", "check", "quickstart", "--dataset_mixer_list", str(path)]
        for label in ("first", "cached"):
            started = time.perf_counter()
            process = subprocess.Popen(command, env={**os.environ, "OPEN_RL_CACHE": folder}, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            print(f"{label}: {time.perf_counter() - started:.0f} s, peak memory {usage.ru_maxrss / 2**20:.2f} GiB")
