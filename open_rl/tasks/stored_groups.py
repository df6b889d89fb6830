"""Turns a step's groups into their stored form and back, for a checkpoint that is saved between two updates."""

from collections import Counter

from open_rl.data.prompts import Prompt
from open_rl.pictures.picture import Picture, Pictures
from open_rl.stored.forms import GroupForm, InteractionForm, PictureForm, SampleForm, SamplingForm, ScoreForm, TurnForm
from open_rl.types import Alternatives, Completion, Group, Interaction, Sample, Sampling, Score, Turn, pictures_of


def group_form(position: int, group: Group) -> GroupForm:
    """The prompt is not stored, since its position in the stream finds it again."""
    return {
        "task": group.prompt.task,
        "position": position,
        "policy_step": group.policy_step,
        "samples": [_sample_form(sample) for sample in group.samples],
        "pictures": picture_forms(pictures_of(group.samples)),
        "sampling": _sampling_form(group.sampling),
    }


def group_from(form: GroupForm, prompt: Prompt) -> Group:
    samples = [_sample_from(sample) for sample in form["samples"]]
    pictures = pictures_from(form["pictures"])
    for sample in samples:
        sample.pictures = pictures
    return Group(prompt, form["policy_step"], samples, _sampling_from(form["sampling"]))


def picture_forms(pictures: Pictures) -> dict[str, PictureForm]:
    """With their bytes, since the data may have moved by the time that the run goes on."""
    return {key: {"size": picture.size, "content": picture.read()} for key, picture in pictures.items()}


def pictures_from(forms: dict[str, PictureForm]) -> dict[str, Picture]:
    return {key: Picture(key, form["size"], content=form["content"]) for key, form in forms.items()}


def _sampling_form(sampling: Sampling) -> SamplingForm:
    return {
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "stop_ids": sampling.stop_ids,
        "stop_strings": sampling.stop_strings,
        "hidden_ids": sampling.hidden_ids,
        "hidden_ending": sampling.hidden_ending,
        "replays_mask": sampling.replays_mask,
        "likeliest": sampling.likeliest,
        "reports_routing": sampling.reports_routing,
    }


def _sampling_from(form: SamplingForm) -> Sampling:
    return Sampling(
        max_tokens=form["max_tokens"],
        temperature=form["temperature"],
        top_p=form["top_p"],
        top_k=form["top_k"],
        stop_ids=form["stop_ids"],
        stop_strings=form["stop_strings"],
        hidden_ids=form["hidden_ids"],
        hidden_ending=form["hidden_ending"],
        replays_mask=form["replays_mask"],
        likeliest=form["likeliest"],
        reports_routing=form["reports_routing"],
    )


def _sample_form(sample: Sample) -> SampleForm:
    return {
        "turns": [_turn_form(turn) for turn in sample.turns],
        "score": _score_form(sample.score),
        "interaction": _interaction_form(sample.interaction) if sample.interaction else None,
    }


def _sample_from(form: SampleForm) -> Sample:
    return Sample(
        turns=[_turn_from(turn) for turn in form["turns"]],
        score=_score_from(form["score"]),
        interaction=_interaction_from(form["interaction"]) if form["interaction"] else None,
    )


def _turn_form(turn: Turn) -> TurnForm:
    completion = turn.completion
    return {
        "prompt": turn.prompt,
        "completion": {
            "token_array": completion.token_array,
            "logprob_array": completion.logprob_array,
            "utf8": completion.utf8,
            "finish_reason": completion.finish_reason,
            "policy_step": completion.policy_step,
            "sampling_mask": completion.alternatives.sampling_mask,
            "likeliest_ids": completion.alternatives.likeliest_ids,
            "likeliest_logprobs": completion.alternatives.likeliest_logprobs,
            "routing": completion.routing,
        },
    }


def _turn_from(form: TurnForm) -> Turn:
    stored = form["completion"]
    completion = Completion(
        token_array=stored["token_array"],
        logprob_array=stored["logprob_array"],
        utf8=stored["utf8"],
        finish_reason=stored["finish_reason"],
        policy_step=stored["policy_step"],
        alternatives=Alternatives(stored["sampling_mask"], stored["likeliest_ids"], stored["likeliest_logprobs"]),
        routing=stored["routing"],
    )
    return Turn(form["prompt"], completion)


def _score_form(score: Score) -> ScoreForm:
    return {
        "reward": score.reward,
        "correct": score.correct,
        "metrics": score.metrics,
        "failure": score.failure,
        "detail": score.detail,
        "shares": score.shares,
        "extras": score.extras,
        "blame": score.blame,
        "roles": score.roles,
    }


def _score_from(form: ScoreForm) -> Score:
    return Score(
        reward=form["reward"],
        correct=form["correct"],
        metrics=form["metrics"],
        failure=form["failure"],
        detail=form["detail"],
        shares=form["shares"],
        extras=form["extras"],
        blame=form["blame"],
        roles=form["roles"],
    )


def _interaction_form(interaction: Interaction) -> InteractionForm:
    """The copy of its environment is not stored, since the rewards that read it have run."""
    return {
        "opening": interaction.opening,
        "messages": interaction.messages,
        "turn_rewards": interaction.turn_rewards,
        "turn_roles": interaction.turn_roles,
        "reward": interaction.reward,
        "counts": dict(interaction.counts),
        "tool_seconds": interaction.tool_seconds,
        "is_out_of_tokens": interaction.is_out_of_tokens,
        "failure": interaction.failure,
        "detail": interaction.detail,
        "is_models_failure": interaction.is_models_failure,
    }


def _interaction_from(form: InteractionForm) -> Interaction:
    return Interaction(
        opening=form["opening"],
        messages=form["messages"],
        turn_rewards=form["turn_rewards"],
        turn_roles=form["turn_roles"],
        reward=form["reward"],
        counts=Counter(form["counts"]),
        tool_seconds=form["tool_seconds"],
        is_out_of_tokens=form["is_out_of_tokens"],
        failure=form["failure"],
        detail=form["detail"],
        is_models_failure=form["is_models_failure"],
    )
