"""`remote_checkpoint_dir`, against moto's S3 server behind a line that can be cut."""

import contextlib
import logging
import random
import select
import shutil
import signal
import socket
import socketserver
import threading
import time
import uuid

import boto3
import botocore.config
import pytest
from moto.server import ThreadedMotoServer
from olmo_core import io

from open_rl import InputError, RunError, Stopped
from open_rl.stored.remote import RemoteCheckpoints
from tests.support import Hook, killed, metrics_of, same_weights, start, steps_in, wait_until, without_times


class Line(socketserver.BaseRequestHandler):
    """Passes bytes on to the S3 server, until as many have gone there as `server.bytes_left` allows."""

    def handle(self):
        line = self.server
        with contextlib.suppress(OSError), socket.create_connection(line.target) as other:
            while line.bytes_left > 0:
                for end in select.select([self.request, other], [], [], 0.1)[0]:
                    if not (data := end.recv(4096)):
                        return
                    line.bytes_left -= len(data) if end is self.request else 0
                    (other if end is self.request else self.request).sendall(data)


class Store:
    def __init__(self, line):
        self.line = line
        self.client = boto3.client("s3", endpoint_url="http://{}:{}".format(*line.target))
        self.bucket = uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.bucket)
        self.url = f"s3://{self.bucket}/runs/one"

    def cut_after(self, count):
        self.line.bytes_left = count

    def mend(self):
        self.line.bytes_left = float("inf")

    def objects(self):
        found = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return [each["Key"].removeprefix("runs/one/") for each in found]

    def listed(self):
        return [key.removesuffix(".json") for key in self.objects() if key.startswith("step")]

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=f"runs/one/{key}", Body=content)


@pytest.fixture
def store(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Line) as line:
        line.daemon_threads, line.target, line.bytes_left = True, server.get_host_and_port(), float("inf")
        threading.Thread(target=line.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*line.server_address))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "for-tests")
        # OLMo-core's own client would try for minutes.
        impatient = boto3.Session().client("s3", config=botocore.config.Config(retries={"total_max_attempts": 1}))
        monkeypatch.setattr(io, "_get_s3_client", lambda scheme: impatient)
        monkeypatch.setattr(io, "_wait_before_retry", lambda attempt: None)
        yield Store(line)
        line.shutdown()
    server.stop()


@pytest.fixture
def copied(fit, store, tmp_path):
    settings = {"remote_checkpoint_dir": store.url, "output_dir": tmp_path / "disk" / "run", "checkpoint_state_freq": 1}
    return lambda **others: fit(**settings | others)


def wipe(tmp_path):
    shutil.rmtree(tmp_path / "disk", ignore_errors=True)


def assert_same_run(folder, unbroken):
    assert same_weights(folder / "hf", unbroken / "hf")
    assert without_times(metrics_of(folder)) == without_times(metrics_of(unbroken))
    assert steps_in(folder / "traces") == steps_in(unbroken / "traces")


def fail(trainer):
    raise KeyError("mine")


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("hook", "error", "listed"),
    [
        (Hook("pre_first_update", lambda _: signal.raise_signal(signal.SIGTERM), 2), Stopped, "step1+1"),
        (Hook("pre_step", fail, 3), KeyError, "step2"),
    ],
)
def test_an_empty_disk_resumes_from_the_copy(copied, fit, store, tmp_path, capsys, hook, error, listed):
    store.put("notes.txt", b"someone's own")
    settings = {"num_mini_batches": 2, "keep_last_n_checkpoints": 1}
    with pytest.raises(error):
        copied(**settings, checkpoint_state_freq=100, callbacks={"end": hook})
    assert store.listed() == [listed]
    wipe(tmp_path)
    folder = copied(**settings).output_dir
    assert "Resuming from" in capsys.readouterr().err
    assert_same_run(folder, fit(**settings).output_dir)
    assert store.listed() == steps_in(folder / "checkpoints") == ["step3"] and "notes.txt" in store.objects()
    assert len({key.split("/")[1] for key in store.objects() if key.startswith("checkpoints/")}) == 1


def test_an_outage_delays_copies_and_the_last_whole_one_stays(copied, store, tmp_path, capsys):
    def cut_within_the_second(trainer):
        wait_until(lambda: store.listed() == ["step1"] and not trainer.checkpointer.being_copied)
        store.cut_after(100_000)

    hooks = {"cut": Hook("pre_step", cut_within_the_second, 2), "remote_copy": {"patience": 0}}
    with pytest.raises(RunError, match=r"Copying to .* has failed"):
        copied(keep_last_n_checkpoints=1, callbacks=hooks)
    folder = tmp_path / "disk" / "run"
    errors = capsys.readouterr().err
    assert "is not yet copied" in errors and "step3 is NOT copied" in errors
    assert store.listed() == ["step1"]

    shutil.move(folder, tmp_path / "first")
    with pytest.raises(RunError, match="checkpoints may be there"):
        copied()
    store.mend()
    assert_same_run(copied().output_dir, tmp_path / "first")
    assert "Step 1 is fetched" in capsys.readouterr().err


@pytest.mark.slow
def test_copies_catch_up_once_the_store_is_back(copied, store, capsys):
    hooks = {"cut": Hook("pre_train", lambda _: store.cut_after(0))}
    hooks["mend"] = Hook("pre_step", lambda _: time.sleep(0.5) or store.mend(), 3)
    copied(callbacks=hooks)
    assert store.listed() == ["step1", "step2", "step3"] and "works again" in capsys.readouterr().err


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("part", ["distcp", "after_step.pkl"])
def test_a_damaged_copy_gives_way_to_the_one_before_and_is_sent_again(copied, store, tmp_path, capsys, part):
    shutil.move(copied().output_dir, tmp_path / "first")
    store.put(next(key for key in store.objects() if "step3-" in key and key.endswith(part)), b"other")
    for fetched in (2, 3):
        assert_same_run(copied().output_dir, tmp_path / "first")
        assert f"Step {fetched} is fetched" in capsys.readouterr().err
        wipe(tmp_path)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("content", [b'{"format_version": 2, "run', b"", b"[]", b"{}"])
def test_a_manifest_that_cannot_be_read_is_a_damaged_copy(copied, store, tmp_path, capsys, content):
    shutil.move(copied().output_dir, tmp_path / "first")
    for name in ("step1.json", "step3.json"):
        store.put(name, content)
    assert_same_run(copied().output_dir, tmp_path / "first")
    errors = capsys.readouterr().err
    assert "step3.json cannot be read" in errors and "Step 2 is fetched" in errors
    assert store.listed() == ["step2", "step3"]

    wipe(tmp_path)
    for name in ("step2.json", "step3.json"):
        store.put(name, content)
    before = store.objects()
    with pytest.raises(InputError, match=r"No copy in .* is whole"):
        copied()
    assert store.objects() == before


def test_each_copy_lists_the_objects_once(copied, monkeypatch):
    listings = []
    list_directory = io.list_directory

    def counting(url, recurse=False, **options):
        if recurse and str(url).startswith("s3://"):
            listings.append(url)
        return list_directory(url, recurse, **options)

    sent = []
    send = RemoteCheckpoints.send
    monkeypatch.setattr(io, "list_directory", counting)
    monkeypatch.setattr(RemoteCheckpoints, "send", lambda *arguments: sent.append(send(*arguments)))
    copied(num_training_steps=1)
    assert len(listings) == len(sent) > 0


@pytest.mark.slow
def test_a_disk_that_is_behind_takes_the_newer_copy(copied, tmp_path, capsys):
    with pytest.raises(Stopped):
        copied(callbacks=killed("pre_step", 2))
    shutil.copytree(tmp_path / "disk", tmp_path / "old")
    shutil.move(copied().output_dir, tmp_path / "first")
    assert_same_run(copied(output_dir=tmp_path / "old" / "run").output_dir, tmp_path / "first")
    assert "Step 3 is fetched" in capsys.readouterr().err


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("place", ["disk", "lasting"])
def test_traces_that_are_kept_elsewhere_are_linked_again(copied, tmp_path, place):
    copied(rollouts_save_path=tmp_path / place / "rollouts", num_training_steps=1)
    wipe(tmp_path)
    traces = copied(rollouts_save_path=tmp_path / place / "rollouts", num_training_steps=2).output_dir / "traces"
    assert traces.is_symlink() and steps_in(traces) == ["step1.jsonl", "step2.jsonl"]


@pytest.mark.slow
def test_a_run_that_ends_without_a_save_names_what_is_not_copied(copied, store, capsys):
    with pytest.raises(Stopped):
        copied(callbacks={"cut": Hook("pre_train", lambda _: store.cut_after(0)), **killed("pre_step", 2)})
    assert "step1 is NOT copied" in capsys.readouterr().err


def test_another_run_is_refused_the_folder(copied, fit, store, tmp_path):
    copied(num_training_steps=1)
    before = store.objects()
    with pytest.raises(InputError, match="holds the run of"):
        copied(output_dir=tmp_path / "sweep2", learning_rate=0.5)
    with pytest.raises(InputError, match="holds another run"):
        copied(output_dir=fit(num_training_steps=1).output_dir)
    assert store.objects() == before
    with pytest.raises(RunError, match=r"NoSuchBucket.*Check the bucket's name"):
        copied(output_dir=tmp_path / "new", remote_checkpoint_dir="s3://misspelt/run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"remote_checkpoint_dir": "/mnt/copies"}, "use checkpoint_state_dir"),
        ({"remote_checkpoint_dir": "s3://bucket"}, "a folder in a bucket"),
        ({"checkpoint_state_freq": 0}, "needs checkpoints"),
        ({"output_dir": None}, "Set output_dir"),
    ],
)
def test_settings_that_cannot_work_are_refused(fit, settings, message):
    with pytest.raises(InputError, match=message):
        fit(**{"remote_checkpoint_dir": "s3://bucket/run", **settings})


PACE = """
import os, time
from olmo_core.train.callbacks import Callback

class Pace(Callback):
    'Takes one step, and one more once a file is there.'

    def pre_train(self):
        self._first = self.step

    def pre_step(self, batch):
        taken = self.step - self._first - 1
        while (go := os.environ.get("GO")) and taken >= 1 + os.path.exists(go):
            time.sleep(0.01)
"""


@pytest.mark.long
def test_twenty_kills_with_a_wiped_disk_and_a_cut_line(base_settings, fit, store, tmp_path):
    (tmp_path / "pace.py").write_text(PACE)
    common = {"num_training_steps": 42, "checkpoint_state_freq": 1, "keep_last_n_checkpoints": 1, "reward_workers": 0}
    folder = tmp_path / "disk" / "run"
    settings = base_settings | common | {"remote_checkpoint_dir": store.url, "output_dir": folder}
    rng = random.Random(0)
    newest = 0
    for number in range(20):
        go = tmp_path / f"go{number}"
        process = start(settings, "--callbacks.pace.class", f"{tmp_path}/pace.py:Pace", env={"GO": str(go)})
        wait_until(lambda wanted=f"step{newest + 1}": wanted in store.listed(), process)
        if is_cut := number % 2:
            store.cut_after(rng.randrange(100_000))
        go.touch()
        wait_until(lambda: not is_cut or store.line.bytes_left <= 0, process)
        time.sleep(rng.uniform(0, 1.5))
        process.kill()
        output = process.communicate()[0]
        assert "damaged" not in output and (f"Step {newest} is fetched" in output) == (number > 0), output
        store.mend()
        wipe(tmp_path)
        before, newest = newest, max(RemoteCheckpoints(store.url).manifests()).steps
        assert newest - before in ((1,) if is_cut else (1, 2))
    assert_same_run(fit(**settings).output_dir, fit(**common).output_dir)
