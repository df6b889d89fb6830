"""Our loss and gradient against those of TRL's `SFTTrainer` and `DPOTrainer`, on conversations of several turns.

TRL tokenises the same rows itself. The template has generation marks for its sake, and ends a turn with its last token.
"""

import json

import datasets
import pytest
import torch

from tests import talker
from tests.supervised.support import ROWS, gradient_of
from tests.support import Gradients, assert_same_gradient, load_reference, metrics_of, run_ranks, same_weights

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role[0] + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}"
    "{% endif %}{% endfor %}{{ '<|im_start|>a\n' if add_generation_prompt }}"
)
CASES = {
    "sft": ({"objective": "sft"}, {"assistant_only_loss": True}),
    "sft of every token": ({"objective": "sft", "assistant_only_loss": False}, {}),
    "dpo": ({"objective": "dpo"}, {}),
    "dpo_norm": ({"objective": "dpo", "dpo_loss_type": "dpo_norm"}, {"beta": 5.0, "loss_type": "sigmoid_norm"}),
}
# In the second step DPO's policy has left its reference.
TWO_STEPS = {"num_training_steps": 2, "save_freq": 1, "learning_rate": 3e-4, "pack_length": 120}


def trl_trainer(objective, weights, reference, output_dir, **options):
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    tokenizer = talker.make_tokenizer(TEMPLATE)
    tokenizer.pad_token = "<bos>"
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    given = {"train_dataset": datasets.Dataset.from_list(ROWS[objective]), "processing_class": tokenizer}
    if objective == "sft":
        return SFTTrainer(load_reference(weights), SFTConfig(output_dir, **options), **given)
    return DPOTrainer(load_reference(weights), load_reference(reference), DPOConfig(output_dir, **options), **given)


def assert_second_step_matches(name, folder, gradient, start):
    ours, theirs = CASES[name]
    trainer = trl_trainer(ours["objective"], folder / "hf_steps" / "step1", start, str(folder / "trl"), **theirs)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert metrics_of(folder)[1]["loss/total_avg"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradient(gradient, gradient_of(loss, trainer.model))


@pytest.fixture
def template(tmp_path):
    (tmp_path / "marked.jinja").write_text(TEMPLATE)
    return tmp_path / "marked.jinja"


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match_trl(train, talker_model, template, name):
    gradients = Gradients()
    result = train(**CASES[name][0], **TWO_STEPS, chat_template_name=template, callbacks={"g": gradients})
    assert_second_step_matches(name, result.output_dir, gradients[2], talker_model)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ROWS)
def test_like_trl_ends_with_trls_weights(train, talker_model, template, tmp_path, objective):
    """Each batch has all rows, so their order does not count. A large epsilon keeps Adam from blowing up rounding."""
    flags = {"per_device_train_batch_size": 7, "learning_rate": 1e-2, "warmup_steps": 1, "weight_decay": 0.1}
    flags |= {"max_length": 70, "adam_epsilon": 1e-2}
    result = train(objective, like="trl", chat_template_path=template, **flags)
    trainer = trl_trainer(objective, talker_model, talker_model, str(tmp_path / "trl"), save_strategy="no", **flags)
    trainer.train()
    found, start = (dict(load_reference(each).named_parameters()) for each in (result.model_dir, talker_model))
    changes = {name: value - start[name] for name, value in trainer.model.named_parameters()}
    assert_same_gradient({name: value - start[name] for name, value in found.items()}, changes, 1e-6)


STRATEGIES = {"fsdp": {}, "tp": {"tensor_parallel_degree": 2}, "sp": {"sequence_parallel_size": 2}}


@pytest.mark.slow
@pytest.mark.long
def test_two_learners_match_trl_and_resume_exactly(talker_model, template, file_of, tmp_path):
    cases = {}
    for name in ("sft", "dpo"):
        rows = file_of(ROWS[name])
        common = {**CASES[name][0], **TWO_STEPS, "model_name_or_path": talker_model, "chat_template_name": template}
        common |= {"dataset_mixer_list": [rows], "dataset_mixer_eval_list": [rows], "local_eval_every": 1}
        cases |= {(name, strategy): common | settings for strategy, settings in STRATEGIES.items()}
        cases[name, "idle rank"] = common | {"pack_length": 10_000, "train_batch_size": 1, "use_peft": True}
        cases[name, "resumed"] = cases[name, "idle rank"] | {"kill_at": 2, "checkpoint_state_freq": 1}
    cases = {key: settings | {"output_dir": tmp_path / " ".join(key)} for key, settings in cases.items()}
    (tmp_path / "cases.json").write_text(json.dumps(list(cases.values()), default=str))
    run_ranks(2, "tests.supervised.ranks", tmp_path / "cases.json")

    for name in ("sft", "dpo"):
        for strategy in STRATEGIES:
            folder = cases[name, strategy]["output_dir"]
            assert_second_step_matches(name, folder, torch.load(folder / "gradients.pt")[2], talker_model)
            first, second = metrics_of(folder)
            assert first["eval/loss"] == pytest.approx(second["loss/total_avg"], abs=1e-5)
        assert same_weights(*(cases[name, each]["output_dir"] / "hf" for each in ("idle rank", "resumed")))
