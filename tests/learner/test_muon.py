"""`optim muon` against torch's own Muon and AdamW."""

import pytest
import torch

from open_rl import InputError, Stopped
from tests.support import Gradients, killed, load_reference, same_weights, weights_of

MUON = {"optim": "muon", "learning_rate": 1e-2, "weight_decay": 0.3, "muon_momentum": 0.8, "max_grad_norm": None}


def assert_is_torchs_muon(start, gradients, end, tolerance=1e-6):
    """`gradients` has each step's, by the names of transformers' model."""
    model = load_reference(start)
    matrices, others = {}, {}
    for name, value in model.named_parameters():
        is_matrix = ".layers." in name and value.ndim > 1 and "conv1d" not in name
        (matrices if is_matrix else others)[name] = value.detach()
    pieces = {name: list(value) if value.ndim == 3 else [value] for name, value in matrices.items()}
    common = {"lr": MUON["learning_rate"], "weight_decay": MUON["weight_decay"]}
    every_piece = [piece for own in pieces.values() for piece in own]
    muon = torch.optim.Muon(every_piece, momentum=0.8, adjust_lr_fn="match_rms_adamw", **common)
    adamw = torch.optim.AdamW(others.values(), **common)
    for gradient in gradients:
        for name, value in others.items():
            value.grad = gradient[name]
        for name, own in pieces.items():
            for piece, grad in zip(own, gradient[name].view(len(own), *own[0].shape), strict=True):
                piece.grad = grad
        muon.step()
        adamw.step()
    torch.testing.assert_close(load_reference(end).state_dict(), model.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["olmo2", "qwen3_5_moe_text"])
def test_it_is_torchs_muon_on_the_blocks_matrices_and_adamw_on_the_rest(fit, tiny_model, family):
    gradients = Gradients()
    result = fit(model_name_or_path=tiny_model(family), **MUON, callbacks={"g": gradients})
    assert_is_torchs_muon(tiny_model(family), [gradients[step] for step in (1, 2, 3)], result.model_dir)


@pytest.mark.parametrize("options", [{}, {"use_peft": True}, {"advantage_estimator": "gae"}], ids=str)
@pytest.mark.slow_after_first_case
def test_it_resumes_exactly(fit, tiny_model, tmp_path, options):
    settings = {**MUON, **options, "checkpoint_state_freq": 1}
    with pytest.raises(Stopped):
        fit(**settings, output_dir=tmp_path / "killed", callbacks=killed("pre_step", 3))
    resumed = fit(**settings, output_dir=tmp_path / "killed").model_dir
    assert same_weights(resumed, fit(**settings).model_dir)
    before, after = weights_of(tiny_model()), weights_of(resumed)
    assert not any(torch.equal(before[name], after[name]) for name in before if "proj" in name)


def test_a_run_cannot_change_its_optimizer(fit):
    folder = fit(num_training_steps=1).output_dir
    with pytest.raises(InputError, match="optim"):
        fit(optim="muon", output_dir=folder)
    with pytest.raises(InputError, match="optim"):
        fit(optim="muon", resume_from_checkpoint=folder)


def test_it_is_refused_where_it_would_update_nothing(fit):
    with pytest.raises(InputError, match="optim muon has no effect"):
        fit(optim="muon", use_peft=True, lora_target_modules=["lm_head"])
