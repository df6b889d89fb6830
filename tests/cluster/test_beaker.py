import datetime
import ipaddress
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from open_rl.cli.flags import config_from
from open_rl.config import load_config
from open_rl.engines.vllm.placement import engine_places
from tests.servers import json_server
from tests.support import ROOT, Hook

beaker = pytest.importorskip("beaker")
SCRIPTS = sorted(path.name for path in (ROOT / "launch").glob("*.sh") if path.stem not in ("common", "local"))
TRAIN = ["--", "open-rl", "train", "quickstart", "--output_dir", "/weka/bucket/run"]
JOB = ["launch", "--image", "me/image", "--weka", "bucket"]


def dry_run(script, *arguments, **variables):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "DRY_RUN": "1", **variables}
    done = subprocess.run([ROOT / "launch" / script, *arguments], env=env, cwd="/", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_scripts_dry_run_is_a_beaker_spec(script):
    printed = yaml.safe_load(dry_run(script))
    with pytest.warns(DeprecationWarning, match="preemptible"):
        assert beaker.BeakerExperimentSpec.from_json(printed).to_json() == printed
        assert beaker.BeakerTaskContext.from_json(printed["tasks"][0]["context"]).preemptible
    assert printed["tasks"][0]["replicas"] == (2 if "two_nodes" in script else 1)


def test_the_reference_script_takes_its_variables_and_passes_arguments_on_unchanged():
    odd = 'it\'s "$HOME" `x` *'
    variables = {"BEAKER_IMAGE": "me/mine", "RUN_NAME": "r1", "CLUSTER": "ai2/a", "PRIORITY": "high"}
    (task,) = yaml.safe_load(dry_run("qwen3_4b_dapo_math_oc.sh", "--stop_strings", odd, "--seed", "7", **variables))[
        "tasks"
    ]
    config = config_from(task["command"][2:])
    assert (task["image"], task["constraints"], task["context"]["priority"]) == (
        {"beaker": "me/mine"},
        {"cluster": ["ai2/a"]},
        "high",
    )
    assert (task["resources"]["gpuCount"], task["datasets"][0]["mountPath"]) == (8, "/tmp-3m")
    assert config.run.output_dir == config.checkpoint.checkpoint_state_dir == "/tmp-3m/r1"
    assert (config.rollout.stop_strings, config.run.seed, config.learner.activation_memory_budget) == ([odd], 7, 0.5)
    assert {"name": "HF_TOKEN", "secret": "HF_TOKEN"} in task["envVars"]


def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("launch/*.sh"), *ROOT.glob("scripts/*.sh"), ROOT / ".ci" / "run"]
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_every_recipe_validates(recipe):
    config = load_config(recipe, {"dataset_mixer_list": "mbpp.jsonl"} if recipe == "code" else {})
    config.check_training()
    assert len(engine_places(config.engine, config.learner.learners_by_node, 8)) == config.engine.vllm_num_engines


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ([], ["--output_dir", "/weka/bucket/../other/run"], "on no mount"),
        ([], ["--checkpoint_state_dir", "/weka/bucket2"], "on no mount"),
        ([], ["--checkpoint_state_freq", "0"], "needs checkpoints"),
        ([], ["--callbacks.checkpointer=null"], "needs checkpoints"),
        ([], ["--lerning_rate", "1"], "Did you mean learning_rate"),
        ([], ["--num_learners_per_node", "8", "--vllm_num_engines", "1"], "do not fit"),
        (["--num_nodes", "1"], ["--num_learners_per_node", "8", "8"], "call for 2 nodes"),
        (["--env", "HF_TOKEN=hunter2"], [], "Use --secret"),
        (["--priorty", "low"], [], "Did you mean priority"),
    ],
)
def test_a_job_that_would_fail_or_lose_work_is_refused(cli, options, settings, message):
    status, spec, errors = cli(*JOB, "--dry_run", *options, *TRAIN, *settings)
    assert (status, spec) == (2, "") and message in errors and "hunter2" not in errors


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ([], ("/output", None)),
        (["--output_dir", "/scratch/a", "--checkpoint_state_dir", "b"], ("/output", "/output/checkpoints")),
        (["--output_dir", "/output/mine", "--checkpoint_state_dir", "/weka/bucket"], ("/output/mine", "/weka/bucket")),
    ],
)
def test_a_job_without_a_mount_keeps_its_folders_in_the_result(cli, folders, expected):
    _, spec, warnings = cli(*JOB, "--dry_run", "--no_preemptible", "--", "open-rl", "train", "quickstart", *folders)
    (task,) = yaml.safe_load(spec)["tasks"]
    config = config_from(task["command"][2:])
    assert (config.run.output_dir, config.checkpoint.checkpoint_state_dir) == expected
    assert task["result"]["path"] == "/output" and ("which Beaker keeps" in warnings) == (expected[0] == "/output")


def test_retries_reach_the_spec(cli):
    assert yaml.safe_load(cli(*JOB, "--dry_run", "--max_retries", 2, *TRAIN)[1])["retry"] == {"allowedTaskRetries": 2}


def certificate():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.UTC)
    day, pem = datetime.timedelta(days=1), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, builder.sign(key, hashes.SHA256()).public_bytes(pem)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Beaker's HTTP and gRPC services on loopback, and the variables that point a client at them."""
    import grpc
    from beaker import beaker_pb2 as pb
    from beaker import beaker_pb2_grpc

    seen = SimpleNamespace(requests=[], descriptions=[], is_down=False)
    workload = pb.Workload(experiment=pb.Experiment(id="EX1"))

    class Service(beaker_pb2_grpc.BeakerServicer):
        def ResolveWorkspaceName(self, request, context):
            return pb.ResolveWorkspaceNameResponse(workspace_id=f"id-of-{request.workspace_name}")

        def GetWorkload(self, request, context):
            if seen.is_down:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "no")
            return pb.GetWorkloadResponse(workload=workload)

        def UpdateWorkload(self, request, context):
            seen.descriptions.append(request.description)
            return pb.UpdateWorkloadResponse(workload=workload)

    folder, (key, public) = tmp_path_factory.mktemp("beaker"), certificate()
    server = grpc.server(ThreadPoolExecutor(2))
    beaker_pb2_grpc.add_BeakerServicer_to_server(Service(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, public)]))
    server.start()
    with (
        json_server(lambda request: seen.requests.append(request) or (200, {"id": "EX1"})) as url,
        pytest.MonkeyPatch.context() as patch,
    ):
        (folder / "roots.pem").write_bytes(public)
        (folder / "config.yml").write_text(
            json.dumps({"user_token": "made-up", "agent_address": url, "rpc_address": f"127.0.0.1:{port}"})
        )
        patch.setenv("BEAKER_CONFIG", str(folder / "config.yml"))
        patch.setenv("BEAKER_ADDR", url)
        patch.setenv("BEAKER_TOKEN", "made-up")
        patch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(folder / "roots.pem"))
        yield seen
    server.stop(0)


def test_submission_through_the_real_client(cli, stand_in):
    status, printed, _ = cli(
        *JOB, "--workspace", "ai2/mine", "--budget", "ai2/b", "--env", "A=b c", "--secret", "HF_TOKEN=mine", *TRAIN
    )
    (request,) = stand_in.requests
    spec = json.loads(request.body)
    assert (
        status == 0
        and printed.strip().endswith("/ex/EX1")
        and "workspaces/id-of-mine/experiments?name=quickstart-" in request.path
    )
    assert spec["budget"] == "ai2/b" and spec["tasks"][0]["command"] == TRAIN[1:]
    assert spec["tasks"][0]["envVars"][1:] == [{"name": "A", "value": "b c"}, {"name": "HF_TOKEN", "secret": "mine"}]


@pytest.mark.parametrize("is_down", [False, True])
def test_progress_goes_into_the_description_and_a_failure_stops_nothing(fit, stand_in, monkeypatch, caplog, is_down):
    for name, value in {
        "JOB_ID": "J",
        "NODE_ID": "N",
        "JOB_KIND": "batch",
        "EXPERIMENT_ID": "EX1",
        "WORKLOAD_ID": "EX1",
    }.items():
        monkeypatch.setenv(f"BEAKER_{name}", value)
    stand_in.is_down, stand_in.descriptions = is_down, []
    patient = Hook("pre_step", lambda trainer: trainer.callbacks["beaker"]._thread.join())
    assert fit(run_name="mine", callbacks={"patient": patient}).metrics["step"] == 3
    assert ("Failed to update Beaker" in caplog.text) == is_down
    assert is_down or ("step 3/3" in stand_in.descriptions[-1] and "mine" in stand_in.descriptions[-1])
