"""`open-rl launch --backend slurm`: its script, and its jobs on a real Slurm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.cluster.local_slurm import ask, running_slurm
from tests.support import ROOT, as_flags, metrics_of, same_weights, wait_until, without_times

LAUNCH = ["launch", "--backend", "slurm"]
TRAIN = ["--", "open-rl", "train", "quickstart", "--output_dir", "/shared/run"]
TWO_NODES = ["--num_learners_per_node", "1", "1"]
ODD = "a 'b' \"c\" $(touch no) `d` \\e #f %j;\n{g}"
HOLD = """
import os, time
from pathlib import Path
from olmo_core.train.callbacks import Callback

class Hold(Callback):
    def pre_train(self):
        node, rank = os.environ.get("SLURMD_NODENAME"), os.environ.get("RANK")
        Path(f"{node} {rank}").write_text(os.environ.get("MY_TOKEN", "") + os.environ.get("ODD", ""))

    def post_step(self):
        while self.step == 2 and Path("hold").exists() and not self.trainer.halt.cause:
            Path("held").touch()
            time.sleep(0.1)
        if Path("fail").exists():
            raise KeyError("mine")
"""


def test_the_script_has_the_options_and_is_sound(cli):
    options = ["--partition", "h100", "--account", "lab", "--time_limit", "1d2h", "--num_nodes", "2", "--dry_run"]
    status, script, _ = cli(
        *LAUNCH, *options, "--sbatch", "qos=high", "exclusive", "gpus-per-node=h100:8", *TRAIN, *TWO_NODES
    )
    found = set(re.findall(r"^#SBATCH --(.*)", script, re.MULTILINE))
    assert status == 0 and {"partition=h100", "account=lab", "time=1560", "nodes=2", "qos=high", "exclusive"} < found
    assert "gres=gpu:8" not in found and "--num_nodes 2" in script
    shellcheck = Path(sys.executable).with_name("shellcheck")
    checked = subprocess.run([shellcheck, "--severity=warning", "-"], input=script, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["--env", "HF_TOKEN=hf_123456789"], [], "--secret HF_TOKEN=FILE"),
        (["--secret", "HF_TOKEN=hf_123456789"], [], "names no file"),
        ([], ["--llm_judge_url", "http://me:hf_123456789@judge/v1"], "holds a secret"),
        (["--time_limit", "8"], [], "such as 90m"),
        (["--time_limit", "5m"], [], "leaves no time to train"),
        (["--sbatch", "nodes=3"], [], "Use --num_nodes"),
        (["--partition", "a\nb"], [], "line break"),
        (["--weka", "bucket"], [], "Unknown option --weka"),
        (["--gpus", "1"], ["--vllm_num_engines", "4"], "GPU"),
        ([], ["--checkpoint_state_freq", "0"], "needs checkpoints"),
        ([], ["--reward_fn", "missing.py:f"], "missing.py, which is not here"),
        ([], ["--output_dir", "/tmp/run"], "or set remote_checkpoint_dir"),
        ([], [*TWO_NODES, "--output_dir", "/tmp/run"], "could not share it"),
    ],
)
def test_what_would_fail_after_the_queue_is_refused(cli, options, settings, message):
    status, output, errors = cli(*LAUNCH, "--dry_run", *options, *TRAIN, *settings)
    assert status == 2 and message in errors and "hf_123456789" not in output + errors


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", ["olmo2_7b_two_nodes", "one_gpu", "qwen3_4b_dapo_math", "qwen3_4b_dapo_math_oc"])
def test_the_launch_scripts_take_slurm(name):
    variables = {
        "BACKEND": "slurm",
        "DRY_RUN": "1",
        "OUTPUT_ROOT": "/shared",
        "PARTITION": "p",
        "SBATCH": "mem=0 qos=a",
    }
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    script = subprocess.check_output([ROOT / "launch" / f"{name}.sh"], env=os.environ | variables, text=True)
    assert "#SBATCH --partition=p\n" in script and "#SBATCH --qos=a\n" in script
    assert f"#SBATCH --nodes={2 if 'two' in name else 1}\n" in script and "--output_dir /shared/" in script


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    assert shutil.which("slurmctld"), "Install Debian's slurmctld, slurmd, slurm-client and munge, or their like."
    with running_slurm(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(scope="module")
def settings(base_settings):
    return base_settings | {"num_training_steps": 4, "num_learners_per_node": [1, 1], "stop_strings": [ODD]}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    import open_rl

    own = {"num_learners_per_node": 2, "output_dir": tmp_path_factory.mktemp("unbroken")}
    return open_rl.fit(**settings | own).output_dir


@pytest.fixture
def submit(slurm, cli, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("hold.py").write_text(HOLD)
    Path("hold").touch()

    def run(*options):
        flags = [*as_flags(settings), "--output_dir", "run", "--callbacks.hold.class", "hold.py:Hold"]
        status, output, errors = cli(*LAUNCH, "--gpus", 0, *options, "--", "open-rl", "train", *flags)
        assert status == 0, errors
        return output.split()[-1]

    return run


def fact(job, name):
    return re.search(rf"\b{name}=(\S+)", ask("scontrol", "show", "job", job))[1]


def log_of(job):
    return "".join(path.read_text() for path in Path().glob(f"*-{job}.out"))


def wait_until_held(job):
    wait_until(lambda: Path("held").exists() or fact(job, "JobState") not in ("PENDING", "RUNNING"))
    assert Path("held").exists(), log_of(job)


def ended_as(job):
    wait_until(lambda: not ask("squeue", "-h", "-j", job))
    return fact(job, "JobState"), int(fact(job, "Restarts"))


def assert_it_resumes(job, unbroken):
    wait_until(lambda: fact(job, "JobState") not in ("RUNNING", "COMPLETING"))
    assert fact(job, "JobState") == "PENDING" and Path("run/checkpoints/step2").is_dir(), log_of(job)
    Path("hold").unlink()
    ask("scontrol", "update", f"JobId={job}", "StartTime=now+5")  # Slurm would hold it for two minutes.
    assert ended_as(job) == ("COMPLETED", 1), log_of(job)
    assert same_weights("run/hf", unbroken / "hf")
    assert without_times(metrics_of("run")) == without_times(metrics_of(unbroken))


@pytest.mark.slurm
@pytest.mark.parametrize("partition", ["low", "curt"])
def test_a_preempted_job_on_two_nodes_ends_with_the_bits_of_an_unbroken_one(submit, unbroken, partition):
    """One partition gives a grace time, and the other only the seconds between SIGTERM and SIGKILL."""
    Path("token").write_text("hush-123456\n")
    options = ["--secret", "MY_TOKEN=token", "--env", f"ODD={ODD}", "--sbatch", 'comment=a "b" #c']
    job = submit("--partition", partition, *options)
    wait_until_held(job)
    assert Path("first 0").read_text() == Path("second 1").read_text() == f"hush-123456{ODD}"
    assert yaml.safe_load(Path("run/config.yaml").read_text())["stop_strings"] == [ODD] and not Path("no").exists()
    shown = ask("scontrol", "write", "batch_script", job, "-") + ask("scontrol", "show", "job", job)
    assert 'Comment=a "b" #c' in shown and "hush" not in shown
    ask("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true")
    assert_it_resumes(job, unbroken)


@pytest.mark.slurm
def test_a_job_saves_before_its_time_limit_and_goes_on(submit, unbroken):
    job = submit("--time_limit", "1h")
    wait_until_held(job)
    ask("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_until(lambda: fact(job, "JobState") != "RUNNING")
    ask("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert_it_resumes(job, unbroken)


@pytest.mark.slurm
def test_a_job_that_fails_by_its_own_error_is_not_queued_again(submit):
    Path("fail").touch()
    job = submit()
    assert ended_as(job) == ("FAILED", 0) and "mine" in log_of(job)


@pytest.mark.slurm
def test_a_cancelled_job_saves_and_is_not_queued_again(submit):
    job = submit()
    wait_until_held(job)
    ask("scancel", job)
    assert ended_as(job) == ("CANCELLED", 0) and "is saved in" in log_of(job), log_of(job)
