"""A teacher that sees more than the student, and the loss over a teacher's likeliest tokens."""

import pytest
import torch
from trl.experimental.sdft.loss_utils import compute_sampled_token_self_distillation_loss

from open_rl import InputError, Stopped
from open_rl.config import load_config
from tests import talker, tiny
from tests.algorithms.literal import at_the_samples, gradient_of, second_update, whole_logprobs
from tests.support import (
    Gradients,
    assert_same_gradient,
    killed,
    load_reference,
    metrics_of,
    same_weights,
    traces_of,
)

# A question that ends in `a` merges with a hint that begins with `b`, so the two cannot be tokenised apart.
ROWS = [{"question": f"{n}+1 a", "Worked Hint": f"be {n + 1}" if n % 4 else None} for n in range(8)]
TEMPLATE = "{prompt}{privileged_context}."


@pytest.fixture
def taught(tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    settings = {"dataset_mixer_list": data, "teacher_context_key": "worked_hint", "teacher_prompt_template": TEMPLATE}
    return {**settings, "reward_fn": [], "num_unique_prompts_rollout": 8, "num_samples_per_prompt_rollout": 1}


def teachers_prompt(sample):
    question, hint = ROWS[sample["row"]].values()
    messages = [{"role": "user", "content": f"{question}{hint}." if hint else question}]
    return tiny.make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("kind", ["base", "live", "ema"])
def test_the_second_steps_gradient_is_trls_under_each_kind_of_teacher(fit, tiny_model, taught, kind):
    gradients = Gradients()
    settings = {"teacher_model_kind": kind, **({"teacher_update_rate": 0.3} if kind == "ema" else {})}
    folder = fit(**taught, **settings, num_training_steps=2, save_freq=1, callbacks={"g": gradients}).output_dir
    student, teacher = load_reference(folder / "hf_steps" / "step1"), load_reference(tiny_model()).requires_grad_(False)
    for own, students in zip(teacher.parameters(), student.parameters(), strict=True):
        own.lerp_(students.detach(), {"base": 0, "live": 1, "ema": 0.3}[kind])

    def losses(sample):
        logits = whole_logprobs(student, sample), whole_logprobs(teacher, sample, teachers_prompt(sample))
        tokens = torch.tensor(sample["completion_tokens"])
        return compute_sampled_token_self_distillation_loss(*logits, tokens, distillation_alpha=1.0)

    assert_same_gradient(gradients[2], gradient_of(student, traces_of(folder, 2), losses))


@pytest.mark.parametrize("options", [{}, {"use_peft": True, "distillation_topk": 5}], ids=str)
def test_an_averaged_teacher_resumes_exactly(fit, taught, tmp_path, options):
    settings = {
        **taught,
        **options,
        "teacher_model_kind": "ema",
        "teacher_update_rate": 0.5,
        "checkpoint_state_freq": 1,
    }
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "killed", callbacks=killed("pre_step", 3))
    unbroken = fit(**settings)
    assert same_weights(fit(**settings, output_dir=tmp_path / "killed").model_dir, unbroken.model_dir)
    frozen = fit(**taught, **options)
    kls = [[row["objective/teacher_kl"] for row in metrics_of(run.output_dir)] for run in (unbroken, frozen)]
    assert kls[0][0] == kls[1][0] and kls[0][1] != kls[1][1]


@pytest.mark.parametrize("rule", [{}, {"top_k": 2}], ids=str)
def test_the_loss_over_another_teachers_likeliest_tokens_is_its_formula(fit, tiny_model, taught, rule):
    """It is over the whole vocabulary, or the student could never learn a token that top-k leaves out."""
    settings = {"teacher_name_or_path": tiny_model("qwen2"), "distillation_topk": 5, "teacher_weight": 0.5, **rule}
    run = second_update(fit, tiny_model("olmo2"), **taught, **settings)
    teacher = load_reference(tiny_model("qwen2")).requires_grad_(False)

    def losses(sample):
        top = whole_logprobs(teacher, sample, teachers_prompt(sample)).exp().topk(5)
        renormalised = top.values / top.values.sum(-1, keepdim=True)
        return -0.5 * (renormalised * whole_logprobs(run.moved, sample).gather(1, top.indices)).sum(-1)

    assert_same_gradient(run.gradient, gradient_of(run.moved, run.samples, losses))
    assert run.metrics["loss/teacher_avg"] == pytest.approx(0.5 * run.metrics["objective/teacher_kl"], rel=1e-5)


def test_every_turn_of_an_episode_is_graded_with_the_context(fit, talker_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "Why?", "hint": "So."}])
    settings = {"model_name_or_path": talker_model, **talker.COMMON, **talker.KINDS["tools"], "reward_fn": []}
    result = fit(**settings | {"dataset_mixer_list": data, "num_training_steps": 1}, teacher_context_key="hint")
    tokenizer, model = talker.make_tokenizer(), load_reference(talker_model)
    question, with_hint = (" ".join(map(str, tokenizer.encode(text))) for text in ("Why?", "Why?\n\nSo."))
    samples = traces_of(result.output_dir, 1)
    assert max(len(sample["turns"]) for sample in samples) > 1
    for sample in samples:
        expected = []
        for turn in talker.turns_of(sample):
            prompt = list(map(int, " ".join(map(str, turn["prompt_tokens"])).replace(question, with_hint, 1).split()))
            expected += at_the_samples(whole_logprobs(model, {**turn, "temperature": 1}, prompt), turn).tolist()
        gaps = torch.tensor(expected) - torch.tensor(sample["logprobs"])
        torch.testing.assert_close(torch.tensor(sample["advantages"]), gaps, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher_context_key": "worked_hnit"}, "Did you mean worked_hint"),
        ({"teacher_prompt_template": "{prompt} {hint}"}, "lacks {privileged_context}"),
        ({"teacher_prompt_template": TEMPLATE + "x" * 500}, "the teacher's context has 512"),
        ({"teacher_update_rate": 0.5}, "without teacher_model_kind ema"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(fit, taught, settings, message):
    with pytest.raises(InputError, match=message):
        fit(**taught | settings)


def test_the_recipes_wording_is_only_for_its_own_task():
    assert "number" in load_config("self_distillation").algorithm.teacher_prompt_template
    own = load_config("self_distillation", {"dataset_mixer_list": ["essays.csv"], "teacher_context_key": "outline"})
    assert own.algorithm.teacher_prompt_template == "{prompt}\n\n{privileged_context}"
