"""Refuses a run in which some part would not see the pictures, and settings for pictures that have no effect."""

from open_rl.errors import InputError, naming
from open_rl.rewards.model import SEES_NO_PICTURES
from open_rl.run.plan import Plan

_OF_PICTURES = ["mm_processor_kwargs", "train_vision_tower"]


def check_pictures(plan: Plan, for_training: bool) -> None:
    config = plan.config
    if plan.source.processor is None:
        config.model.refuse_unused(_OF_PICTURES, f"since {plan.source.name} reads only text")
    elif not plan.may_have_pictures:
        config.model.refuse_unused(_OF_PICTURES, "while no row has a picture, and nothing can return one")
    if config.model.train_vision_tower and for_training:
        _check_training_of_the_tower(plan)
    if not plan.data_has_pictures:
        return

    family = plan.source.raw_config["model_type"]
    for other in plan.sources[1:]:
        if type(other.processor) is not type(plan.source.processor):
            raise InputError(f"The rows have pictures, so {other.name} must be a {family} model too. Use one.")
    for task in plan.tasks:
        if task.settings.reward.reward_model_path and any(part.has_pictures for part in task.prompts.parts):
            with naming(task.settings.label):
                raise InputError(SEES_NO_PICTURES)
    if config.engine.uses_vllm and plan.tasks and not plan.vllm_shows_pictures:
        raise InputError(
            f"On a CPU, vLLM does not let a picture's tokens see each other as {family} models do, so it would "
            "sample from another model. Set vllm_num_engines to 0."
        )


def _check_training_of_the_tower(plan: Plan) -> None:
    algorithm = plan.config.algorithm
    if plan.lora:
        raise InputError("An adapter cannot hold a trained vision tower. Remove train_vision_tower, or use_peft.")
    if algorithm.ref_policy_update_freq or (algorithm.has_teacher and algorithm.teacher_model_kind == "ema"):
        name = "ref_policy_update_freq" if algorithm.ref_policy_update_freq else "teacher_model_kind ema"
        raise InputError(f"With {name}, only the text part follows the policy. Remove it, or train_vision_tower.")
