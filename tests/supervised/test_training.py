"""Whole runs of SFT and DPO, against transformers on one turn at a time."""

import pytest
import torch

from open_rl import InputError, Stopped
from open_rl.learner.learner import Learner
from tests import talker
from tests.lora_reference import load_peft, peft_gradients
from tests.stand_in_vllm import StandInVLLM
from tests.supervised.support import (
    ROWS,
    assistant,
    conversation,
    dpo_loss,
    dpo_margins,
    gradient_of,
    pair,
    sft_loss,
    user,
)
from tests.support import (
    Gradients,
    Hook,
    as_flags,
    assert_same_gradient,
    killed,
    load_reference,
    metrics_of,
    rows_of,
    same_weights,
    start,
    wait_until,
    without_times,
)


def never(*arguments, **options):
    raise AssertionError("This is not to be needed.")


def test_sft_trains_each_turn_in_its_true_context_and_starts_no_engine(train, talker_model, file_of, monkeypatch):
    monkeypatch.setattr("open_rl.run.training_parts.build_engine", never)
    gradients = Gradients()
    held_out = [{"messages": conversation(number)} for number in range(20, 25)]
    sources = {"first": file_of(held_out[:1]), "rest": file_of(held_out[1:])}
    result = train("sft", callbacks={"g": gradients}, pack_length=90, dataset_mixer_eval_list=[sources])

    model = load_reference(talker_model)
    loss = sft_loss(model, ROWS["sft"])
    assert result.metrics["loss/total_avg"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradient(gradients[1], gradient_of(loss, model))
    assert result.metrics["batch/packed_tokens"] < 0.97 * result.metrics["batch/tokens"]
    exported = load_reference(result.model_dir)
    assert result.metrics["eval/loss"] == pytest.approx(sft_loss(exported, held_out).item(), abs=1e-5)
    assert result.metrics["eval/rest/loss"] == pytest.approx(sft_loss(exported, held_out[1:]).item(), abs=1e-5)


@pytest.mark.parametrize(("kind", "beta", "reduce"), [("dpo", 0.1, torch.sum), ("dpo_norm", 5, torch.mean)])
@pytest.mark.slow_after_first_case
def test_dpo_compares_with_the_starting_model(train, talker_model, file_of, kind, beta, reduce):
    gradients = Gradients()
    held_out = [pair(number) for number in range(20, 25)]
    held_out[0] |= {"chosen": held_out[0]["rejected"], "rejected": held_out[0]["chosen"]}
    settings = {"dpo_loss_type": kind, "num_train_epochs": 2, "save_freq": 1, "learning_rate": 1e-3, "pack_length": 90}
    result = train("dpo", callbacks={"g": gradients}, dataset_mixer_eval_list=[file_of(held_out)], **settings)
    first, second = metrics_of(result.output_dir)
    assert first["loss/total_avg"] == pytest.approx(0.693147, abs=1e-6)

    first_model, model = load_reference(talker_model), load_reference(result.output_dir / "hf_steps" / "step1")
    loss = dpo_loss(model, first_model, ROWS["dpo"], beta, reduce)
    assert second["loss/total_avg"] == pytest.approx(loss.item(), abs=1e-5) and loss < 0.68
    assert_same_gradient(gradients[2], gradient_of(loss, model))
    margins = dpo_margins(load_reference(result.model_dir), first_model, held_out, beta, reduce)
    assert second["eval/margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert second["eval/accuracy"] == pytest.approx((margins > 0).float().mean().item()) == 0.8


def test_dpo_with_lora_loads_one_model_and_reads_each_pair_once(train, talker_model, monkeypatch):
    from open_rl.run import training_parts

    loaded, read = [], []
    load_model, forward = training_parts.load_model, Learner.forward
    monkeypatch.setattr(training_parts, "load_model", lambda *given: loaded.append(1) or load_model(*given))
    monkeypatch.setattr(Learner, "forward", lambda self, data: read.extend(data) or forward(self, data))
    gradients = Gradients()
    settings = {"use_peft": True, "num_train_epochs": 3, "checkpoint_state_freq": 1, "seed": 1234}
    settings["learning_rate"] = 2e-4
    result = train("dpo", callbacks={"g": gradients}, **settings)
    assert (len(loaded), len(read)) == (1, 2 * len(ROWS["dpo"]))

    model = load_peft(talker_model, result.output_dir / "checkpoints" / "step2" / "adapter")
    dpo_loss(model, load_reference(talker_model), ROWS["dpo"]).backward()
    assert_same_gradient(gradients[3], peft_gradients(model))
    train("dpo", dpo_beta=0.5, **settings)
    assert len(read) == 2 * len(ROWS["dpo"])


def test_dpo_takes_another_reference(train, talker_model, tmp_path):
    other = talker.save_talker(tmp_path / "other", "qwen2")
    result = train("dpo", ref_model_name_or_path=other)
    expected = dpo_loss(load_reference(talker_model), load_reference(other), ROWS["dpo"])
    assert result.metrics["loss/total_avg"] == pytest.approx(expected.item(), abs=1e-5) and abs(expected - 0.693) > 0.01


@pytest.mark.parametrize("objective", ["dpo", "sft"])
@pytest.mark.slow_after_first_case
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(train, objective, tmp_path, monkeypatch):
    """The cache is lost too, so DPO's reference must be computed anew, and from the starting weights."""
    settings = {"train_batch_size": 2, "num_train_epochs": 2, "checkpoint_state_freq": 2, "holdout_share": 0.3}
    settings |= {"local_eval_every": 2, "eval_on_step_0": True}
    unbroken = train(objective, **settings)
    for number, moment in enumerate([("pre_optim_step", 3), ("post_step", 4)]):
        with pytest.raises(Stopped):
            train(objective, callbacks=killed(*moment), output_dir=tmp_path / "broken", **settings)
        monkeypatch.setenv("OPEN_RL_CACHE", str(tmp_path / f"cache{number}"))
    resumed = train(objective, output_dir=tmp_path / "broken", **settings)
    assert same_weights(resumed.model_dir, unbroken.model_dir) and resumed.metrics["step"] == 6
    assert without_times(metrics_of(resumed.output_dir)) == without_times(metrics_of(unbroken.output_dir))


def test_each_pass_has_every_row_once_in_a_new_order(train):
    seen = []
    hook = Hook("post_step", lambda trainer: seen.append(trainer.data_loader.batch["rows"]))
    train("sft", callbacks={"seen": hook}, train_batch_size=3, num_train_epochs=2)
    assert [len(rows) for rows in seen] == [3, 3, 1] * 2
    first, second = ([row for rows in half for row in rows] for half in (seen[:3], seen[3:]))
    assert sorted(first) == sorted(second) == list(range(7)) and first != second


def test_a_callback_can_replace_a_steps_data(train, talker_model):
    def keep_the_first_row(trainer):
        batch = trainer.data_loader.batch
        batch["data"] = [datum for datum in batch["data"] if datum.episode == 0]
        kept.append(ROWS["sft"][batch["rows"][0]])

    kept = []
    result = train("sft", callbacks={"mine": Hook("pre_step", keep_the_first_row)})
    assert result.metrics["loss/total_avg"] == pytest.approx(sft_loss(load_reference(talker_model), kept).item())


def test_a_held_out_share_loses_its_long_rows_as_training_does(train, capsys):
    rows = [{"prompt": f"Q{number}", "completion": "A" * (1 + number % 2 * 20)} for number in range(20)]
    assert "eval/loss" in train("sft", rows, holdout_share=0.5, max_seq_length=20).metrics
    assert "of 10 rows of held_out" in capsys.readouterr().err


def test_a_run_does_not_go_on_with_other_tokens_or_another_objective(train, fit, talker_model):
    folder = train("sft").output_dir
    with pytest.raises(InputError, match="differs from this one: dataset_mixer_list"):
        train("sft", output_dir=folder, assistant_only_loss=False, num_training_steps=2)
    with pytest.raises(InputError, match=r"objective sft, and this one has dpo.*give it as model_name_or_path"):
        train("dpo", resume_from_checkpoint=folder)
    with pytest.raises(InputError, match="objective sft, and this one has rl"):
        fit(model_name_or_path=talker_model, output_dir=folder.parent / "rl", resume_from_checkpoint=folder)


WORKED = [
    {
        "messages": [user(f"{n}+1?"), assistant(f"Let me see {n}."), user("Go on."), assistant(f"It is {n + 1}")],
        "ground_truth": str(n + 1),
        "dataset": "gsm8k",
    }
    for n in range(8)
]


def test_held_out_rows_with_a_verifier_are_sampled_without_their_answer(train, cli):
    trained = []
    hook = Hook("post_step", lambda trainer: trained.extend(trainer.data_loader.batch["rows"]))
    result = train("sft", WORKED, {"rows": hook}, holdout_share=0.25, response_length=4, reward_workers=0)
    samples = rows_of(result.output_dir / "evals" / "step1.jsonl")
    assert len(trained) == 6 and {"eval/loss", "eval/scores"} <= result.metrics.keys()
    held_out = [row for row in WORKED if row["messages"][:3] in [sample["messages"] for sample in samples]]
    assert result.metrics["eval/loss"] == pytest.approx(sft_loss(load_reference(result.model_dir), held_out).item())
    assert len(held_out) == 2

    file = result.output_dir.parent / "again.jsonl"
    flags = as_flags({"model_name_or_path": result.model_dir, "samples": file})
    status, _, errors = cli("eval", result.output_dir / "config.yaml", *flags)
    assert status == 0, errors
    assert [sample["completion"] for sample in rows_of(file)] == [sample["completion"] for sample in samples]


def test_an_eval_of_prompts_alone_is_sampled_and_kept_out_of_training(train, file_of):
    rows = [{"messages": [user(f"{n}+1?"), assistant(f"It is {n + 1}")]} for n in range(5)]
    questions = file_of([{"question": f"{n}+1?", "answer": f"#### {n + 1}"} for n in (3, 4, 5)])
    result = train("sft", rows, dataset_mixer_eval_list=[questions], response_length=4, reward_workers=0)
    assert result.metrics["batch/rows"] == 3 and "eval/scores" in result.metrics and "eval/loss" not in result.metrics


@pytest.mark.slow
@pytest.mark.parametrize("column", ["messages", "query_text"])
def test_the_column_of_the_evals_questions_may_be_named(train, file_of, column):
    """As in a config that SFT shares with a later RL run."""
    demonstrations = [{column: [user(f"say {n}"), assistant(str(n))]} for n in range(4)]
    settings = {"dataset_mixer_eval_list": [file_of([{"query_text": "say 7", "kg": "7"}])], "response_length": 2}
    settings |= {"sft_messages_key": "query_text", "ground_truths_key": "kg", "verifier": "gsm8k"}
    result = train("sft", demonstrations, **settings)
    (sample,) = rows_of(result.output_dir / "evals" / "step1.jsonl")
    assert (sample["messages"], sample["ground_truth"]) == ([user("say 7")], "7")
    assert result.metrics["batch/rows"] == 4 and "eval/loss" not in result.metrics


def test_a_named_column_of_questions_is_never_trained_on_as_plain_text(show, train, file_of):
    rows = [{"q": "say 4", "kg": "4", "messages": [user("say 4"), assistant("4")]}]
    assert show(rows, sft_messages_key="q")[0] == show(rows)[0]
    settings = {"dataset_mixer_eval_list": [file_of([{"q": "say 7", "kg": "7"}])], "verifier": "gsm8k"}
    with pytest.raises(InputError, match="with no answer to train on"):
        train("sft", [{"q": "say 4", "kg": "4"}], sft_messages_key="q", ground_truths_key="kg", **settings)


def test_a_path_may_name_the_evals_questions(train, file_of):
    demonstrations = [{"info": {"id": 1}, "messages": [user("say 4"), assistant("4")]}]
    questions = [file_of([{"info": {"q": "say 7"}, "answer": "7"}])]
    settings = {"sft_messages_key": "info.q", "verifier": "gsm8k", "response_length": 2}
    assert "eval/scores" in train("sft", demonstrations, dataset_mixer_eval_list=questions, **settings).metrics


def test_a_named_column_of_plain_text_gives_a_held_out_loss(train, file_of):
    held_out = [file_of([{"body": "say 7"}])]
    result = train("sft", [{"body": "say 1"}], sft_messages_key="body", dataset_mixer_eval_list=held_out)
    assert "eval/loss" in result.metrics


def test_a_named_column_that_no_source_has_is_refused(train, file_of):
    with pytest.raises(InputError, match="sft_messages_key mesages is read in place"):
        train("sft", sft_messages_key="mesages", dataset_mixer_eval_list=[file_of([{"question": "say 7"}])])


def test_vllm_samples_an_eval_from_the_trained_weights(train, talker_model, file_of):
    settings = {"dataset_mixer_eval_list": [file_of(WORKED[:3])], "response_length": 6, "reward_workers": 0}
    settings |= {"eval_temperature": 0, "num_train_epochs": 3, "eval_on_step_0": True}
    embedded = train("sft", **settings)
    with StandInVLLM(talker_model).serving() as url:
        served = train("sft", vllm_server_urls=url, **settings)
    before, expected, found = (
        [sample["completion_tokens"] for sample in rows_of(run.output_dir / "evals" / f"step{step}.jsonl")]
        for run, step in ((embedded, 0), (embedded, 3), (served, 3))
    )
    assert found == expected != before


@pytest.mark.parametrize("objective", ROWS)
def test_the_commands_check_train_and_report(cli, objective, talker_model, file_of, tmp_path):
    settings = {"objective": objective, "model_name_or_path": talker_model, "output_dir": tmp_path / "run"}
    flags = as_flags(settings | {"dataset_mixer_list": file_of(ROWS[objective]), "holdout_share": 0.3})
    status, output, errors = cli("check", *flags, "--train_batch_size", 2, "--gpus", 1)
    assert status == 0, errors
    assert "5 training rows" in output and "2 for the held-out loss" in output and "3 steps, 1.00 passes" in output
    assert "no engine" in output and "have room without" in output
    status, output, errors = cli("train", *flags)
    assert status == 0, errors
    loss = metrics_of(tmp_path / "run")[-1]["eval/loss"]
    assert f"Held-out loss\n  step 1: {loss:.4f}" in output and "step 1/1  loss" in errors and "Warning" not in errors
    page = (tmp_path / "run" / "report.html").read_text()
    assert "loss/total_avg" in page and f"loss is {loss:,.6g}" in page
    status, _, errors = cli("train", tmp_path / "run" / "config.yaml")
    assert status == 0 and "finished at step 1" in errors


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("objective", ROWS)
def test_sigkill_changes_no_bit(train, objective, talker_model, file_of, tmp_path):
    settings = {"train_batch_size": 2, "num_train_epochs": 10, "checkpoint_state_freq": 3, "learning_rate": 1e-3}
    settings |= {"model_name_or_path": talker_model, "dataset_mixer_list": [file_of(ROWS[objective])]}
    folder = tmp_path / "killed"
    process = start({**settings, "objective": objective, "output_dir": folder})
    metrics = folder / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 7, process)
    process.kill()
    process.communicate()
    assert not (folder / "hf").exists()
    resumed, unbroken = train(objective, output_dir=folder, **settings), train(objective, **settings)
    assert same_weights(resumed.model_dir, unbroken.model_dir)
    assert without_times(metrics_of(folder)) == without_times(metrics_of(unbroken.output_dir))
