import json
import urllib.error
import urllib.request

import psutil
import pytest

from tests.support import are_gone, as_flags, metrics_of, wait_until

pytestmark = pytest.mark.vllm


def test_two_fsdp_learners_feed_an_engine_and_its_embeddings_stay_tied(served):
    """An engine whose output layer had come loose from the embeddings would fail its checksums and the gap."""
    rows = metrics_of(served(num_learners_per_node=2, num_training_steps=4).output_dir)
    assert len(rows) == 4 and max(row["sampler/logprob_diff_max"] for row in rows) < 1e-3


def test_a_second_node_hosts_the_engine_behind_a_token(base_settings, model, start_nodes, tmp_path):
    settings = {
        **base_settings,
        "model_name_or_path": model(),
        "output_dir": tmp_path / "run",
        "num_training_steps": 9999,
    }
    command = ["open-rl", "train", *as_flags(settings), "--vllm_num_engines=1", "--kv_cache_gib=0.05"]
    nodes = start_nodes({"replicas": 2, "envVars": [], "command": command})
    wait_until((tmp_path / "run" / "traces" / "step2.jsonl").exists, nodes[0], seconds=600)
    hosted = psutil.Process(nodes[1].pid).children(recursive=True)
    (port,) = [
        process.cmdline()[process.cmdline().index("--port") + 1] for process in hosted if "--port" in process.cmdline()
    ]
    access = tmp_path / "run" / "engines" / "access.json"
    token = json.loads(access.read_text())["token"]
    assert access.stat().st_mode & 0o077 == 0 and not any(token in " ".join(process.cmdline()) for process in hosted)
    for route, body in {"health": None, "pause": b"", "collective_rpc": b"{}", "inference/v1/generate": b"{}"}.items():
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}", body)
    nodes[1].terminate()
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [143, 143], outputs
    wait_until(lambda: are_gone(hosted), seconds=20)
    assert max(row["sampler/logprob_diff_max"] for row in metrics_of(tmp_path / "run")) < 1e-3
