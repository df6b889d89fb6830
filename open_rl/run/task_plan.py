"""Reads each task's data, and decides from it how the task is played, scored and sampled."""

import dataclasses
import logging
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from open_rl.config import Config
from open_rl.config.notices import check_rows, with_verls_verifier
from open_rl.config.tasks import TaskSettings
from open_rl.data.chat import PromptEncoder
from open_rl.data.examples import Examples
from open_rl.data.holdout import hold_out, leave_to_another_task, read_parts
from open_rl.data.prompts import PromptSet
from open_rl.data.sameness import RowUse
from open_rl.data.settings import DEFAULT_TASK
from open_rl.environments.own_tasks import OwnTasks
from open_rl.environments.plan import EpisodePlan, plan_episodes
from open_rl.errors import InputError, naming
from open_rl.model.source import ModelSource
from open_rl.processes.event_loop import EventLoop
from open_rl.rewards.checked_truths import check_truths
from open_rl.rewards.scorer import EpisodeRewards, Scorer
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import NO_REWARD
from open_rl.run.expert_settings import replays_routing
from open_rl.tasks.screen import Screen
from open_rl.tasks.stops import make_sampling
from open_rl.terminal.display import Activity
from open_rl.types import Sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskPlan:
    """A checked task."""

    settings: TaskSettings
    prompts: PromptSet
    eval_prompts: PromptSet
    verifiers: VerifierChoice
    encoder: PromptEncoder
    sampling: Sampling
    episodes: EpisodePlan | None
    """None for plain answers."""

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def weight(self) -> float:
        return len(self.prompts) if self.settings.weight is None else self.settings.weight

    @property
    def group_size(self) -> int:
        return self.settings.rollout.num_samples_per_prompt_rollout

    @property
    def header_tokens(self) -> int:
        """What the tools' schemas add to each prompt."""
        return self.episodes.header_tokens if self.episodes else 0

    def start_scorer(self, load_model: bool) -> Scorer:
        episodes = EpisodeRewards()
        if self.episodes:
            episodes = EpisodeRewards(
                has_environments=bool(self.episodes.catalogue.environments),
                rewards_every_row=self.episodes.rewards_every_row,
            )
        example = (self.prompts or self.eval_prompts)[0].example
        with naming(self.settings.label):
            return Scorer(self.settings.reward, self.verifiers, example, load_model, episodes)

    def screens(self, scorer: Scorer) -> list[Screen]:
        """Returns the screens of the training and the eval rows, or none if no row has tests to prove."""
        if scorer.prover is None:
            return []
        return [
            Screen(scorer.prover, self.prompts, is_for_training=True),
            Screen(scorer.prover, self.eval_prompts, is_for_training=False),
        ]

    def prove_a_sample(self, scorer: Scorer) -> None:
        for screen in self.screens(scorer):
            with naming(self.settings.label), Activity("Proving tests", None), closing(EventLoop("proofs")) as loop:
                loop.run(screen.try_a_sample()).result()


class _Rows(NamedTuple):
    """A task's rows, before they are tokenised."""

    parts: list[Examples]
    eval_parts: list[Examples]
    encoder: PromptEncoder
    episodes: EpisodePlan | None

    @property
    def use(self) -> RowUse:
        episodes = self.episodes
        if episodes is None:
            return RowUse(self.encoder)
        shows_own_tools = not (episodes.catalogue.all_schemas or episodes.settings.has_agent)
        return RowUse(self.encoder, episodes.brings_prompts, shows_own_tools, episodes.taken_from)


def plan_tasks(
    config: Config, source: ModelSource, for_training: bool, on_gpu: bool = False
) -> tuple[Config, list[TaskPlan]]:
    """Returns the config with what the data has settled, and the tasks. Every rank must call this.

    `on_gpu` matters only to a caller that samples.
    """
    rows: dict[str, _Rows] = {}
    for task in config.tasks:
        if for_training or task.data.has_eval:
            config, rows[task.name] = _read(config, task.name, source, for_training)
    if for_training:
        _hold_out_across_tasks(config, rows)

    plans: list[TaskPlan] = []
    for name, own in rows.items():
        with naming(config.task(name).label):
            first_row = plans[-1].prompts.row_range.stop if plans else 0
            plans.append(_tokenised(config, config.task(name), source, own, first_row, on_gpu))
        if for_training:
            config = config.without(plans[-1].verifiers.unused(), name)
    return config, [dataclasses.replace(plan, settings=config.task(plan.name)) for plan in plans]


def plan_eval_task(config: Config, source: ModelSource, eval_parts: list[Examples]) -> tuple[Config, TaskPlan]:
    """Plans the task of flat settings with these eval sources, and no training data."""
    config, rows = _read(config, DEFAULT_TASK, source, for_training=False, given_eval=eval_parts)
    return config, _tokenised(config, config.task(DEFAULT_TASK), source, rows)


def _read(
    config: Config, name: str, source: ModelSource, for_training: bool, given_eval: list[Examples] | None = None
) -> tuple[Config, _Rows]:
    """Reads and checks one task's rows. Returns the config with what they have settled, and the rows."""
    task = config.task(name)
    data = task.data
    with naming(task.label):
        encoder = PromptEncoder(source.tokenizer, data, source.processor)
        own_tasks = OwnTasks(task.episodes)
        if given_eval:
            parts, eval_parts = list[Examples](), given_eval
        else:
            parts, eval_parts = read_parts(data, for_training or bool(data.holdout_share), own_tasks.rows)
        own_tasks.check(parts + eval_parts)
        traits = check_rows(data, parts + eval_parts, task.episodes.brings_prompts)
        episodes = plan_episodes(task.episodes, traits, sum(len(part.rows) for part in parts + eval_parts), encoder)
    if episodes and episodes.settings.tool_parser_type != task.episodes.tool_parser_type:
        config = config.with_task_values(name, tool_parser_type=episodes.settings.tool_parser_type)
    config = config.without(episodes.unused() if episodes else task.episodes.unused_without_episodes(), name)
    if not (episodes or task.reward.reward_fn or task.reward.reward_model_path):
        reason = "with verifiers alone, which give 0 to an answer that breaks them"
        config = config.without(task.reward.without_effect(["failure_reward"], reason), name)
    config = _with_rewards(config, name, parts or eval_parts, episodes, for_training)
    config = with_verls_verifier(config, name, traits)

    rows = _Rows(parts if for_training else [], eval_parts, encoder, episodes)
    with naming(task.label):
        verifiers = VerifierChoice(config.task(name).reward)
        for part in parts + eval_parts:
            part.require(verifiers.needs_answer, needs_prompt=not rows.use.are_played)
        eval_parts.extend(hold_out(parts, eval_parts, data, rows.use, for_training))
    return config, rows


def _with_rewards(
    config: Config, name: str, parts: list[Examples], episodes: EpisodePlan | None, for_training: bool
) -> Config:
    """Turns verifiers that nobody has asked for off, where an environment or a teacher needs no answers."""
    has_teacher = config.algorithm.has_teacher
    is_rewarded = bool(episodes and episodes.rewards_every_row)
    if config.task(name).reward.verifies_by_default and (is_rewarded or has_teacher):
        verifies = not is_rewarded and any(part.column("has_answer").any() for part in parts)
        if not (verifies or is_rewarded):
            log.info("No row has an answer, so there is no reward, and the teacher alone is learned from.")
        config = config.with_task_values(name, apply_verifiable_reward=verifies)
        if for_training:
            config.check_training()

    task = config.task(name)
    # Tools may give rewards by returning them.
    if not (task.reward.gives_a_reward or is_rewarded or (episodes and episodes.catalogue.tools)):
        with naming(task.label):
            if not has_teacher:
                raise InputError(NO_REWARD)
            if task.rollout.filters(config.algorithm):
                raise InputError(
                    "Without a reward all groups are equal, so filter_zero_std_samples leaves none. Remove it."
                )
    return config


def _hold_out_across_tasks(config: Config, rows: dict[str, _Rows]) -> None:
    """Takes each task's eval rows out of the other tasks' training rows."""
    for name, trained in rows.items():
        for other, evaluated in rows.items():
            if other != name and config.task(name).data.hold_out_eval and config.task(other).data.hold_out_eval:
                with naming(config.task(name).label):
                    leave_to_another_task(trained.parts, trained.use, evaluated.eval_parts, evaluated.use)


def _tokenised(
    config: Config, task: TaskSettings, source: ModelSource, rows: _Rows, first_row: int = 0, on_gpu: bool = False
) -> TaskPlan:
    """Tokenises a task's rows. Training rows are numbered from `first_row`, and eval rows always from 0."""
    episodes = rows.episodes
    context = source.config.max_position_embeddings - (episodes.header_tokens if episodes else 0)
    length = task.rollout.response_length
    shows_own_tools = rows.use.shows_own_tools
    prompts = PromptSet(
        rows.parts,
        rows.encoder,
        room=context - length,
        shows_own_tools=shows_own_tools,
        task=task.name,
        first_row=first_row,
    )
    eval_prompts = PromptSet(
        rows.eval_parts,
        rows.encoder,
        room=context - (config.eval.eval_response_length or length),
        shows_own_tools=shows_own_tools,
        task=task.name,
    )
    if episodes and not episodes.settings.has_agent and (count := prompts.templated + eval_prompts.templated):
        raise InputError(
            f"{count} prompts have been through the chat template already, and an episode must render its own "
            "conversation. Give them as messages."
        )

    verifiers = VerifierChoice(task.reward)
    for part in (*prompts.parts, *eval_prompts.parts):
        check_truths(part, verifiers)
    sampling = make_sampling(task.rollout, source.stop_ids, rows.encoder)
    if len(prompts):
        # What one last token lacks of 1 is known without it, and vLLM lists one more than is needed.
        likeliest = min(config.algorithm.score_centering, source.config.vocab_size - 1)
        sampling = dataclasses.replace(
            sampling,
            replays_mask=task.rollout.replay_sampling_mask,
            likeliest=likeliest,
            reports_routing=replays_routing(config, source, on_gpu),
        )
    if episodes:
        sampling = episodes.adapt(sampling)
    return TaskPlan(task, prompts, eval_prompts, verifiers, rows.encoder, sampling, episodes)
