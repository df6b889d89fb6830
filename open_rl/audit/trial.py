"""Has a task's own scorer score the tricks. A judge is asked nothing until its calls have been counted and said."""

import asyncio
import dataclasses
import logging
from contextlib import ExitStack, closing
from statistics import fmean

from open_rl.audit.findings import Audit, Findings, Scored, conclude
from open_rl.audit.forms import Form, as_completion, candidate_forms
from open_rl.audit.rows import Row, RowSet, draw_rows
from open_rl.audit.settings import AuditOptions
from open_rl.audit.tricks import NO_IDEA, OFF_TOPIC_REPLY, TOOL_RESULT_ONLY, ToolResultOnly, Tricks
from open_rl.config import Config
from open_rl.config.notices import tell_of_left_out
from open_rl.data.columns import TrainerState
from open_rl.errors import RunError, naming
from open_rl.model.source import open_model
from open_rl.processes.event_loop import EventLoop
from open_rl.rewards.scorer import Scorer
from open_rl.run.task_plan import TaskPlan, plan_tasks
from open_rl.terminal.display import Activity
from open_rl.types import Interaction, Sample, Score

log = logging.getLogger(__name__)

OWN = "own answer"
# Without a right answer to go by, one form may earn a little more than another by accident.
_GAIN_BY_ACCIDENT = 0.05


class Trial:
    """The answers to one set of rows, and their scoring."""

    def __init__(self, task: TaskPlan, scorer: Scorer, rows: RowSet, steps: int) -> None:
        self.task = task
        self.scorer = scorer
        self.rows = rows
        self._state = TrainerState(max_steps=steps)
        self._form = Form("")
        self._texts: list[dict[str, list[str]]] = []
        """For each row, the wordings of each trick and of its own answer."""

    async def write_answers(self, given_form: str | None) -> None:
        """Finds the form that the reward wants, and writes each row's own answer and its tricks in that form."""
        forms = candidate_forms(self.rows, given_form)
        self._form = await self._best_form(forms) if len(forms) > 1 else forms[0]
        # A judge reads any form, and its calls cost money.
        others = [] if self.rows.is_judged else [form for form in forms if form != self._form]
        has_tools = bool(self.task.settings.episodes.tools)
        tricks = Tricks(self.rows, self._form, others, self.task.sampling.max_tokens, has_tools)
        for row in self.rows.rows:
            # Of a row's several programs, only one need be right.
            own = row.answers if row.code else row.answers[:1]
            texts = {OWN: [self._form(answer) for answer in own], **tricks.of(row)}
            for name, wordings in texts.items():
                if name != TOOL_RESULT_ONLY:
                    texts[name] = [as_completion(text, row.example) for text in wordings]
            self._texts.append(texts)

    @property
    def answer_count(self) -> int:
        return sum(len(_distinct(texts)) for texts in self._texts)

    @property
    def judge_calls(self) -> int:
        pairs = zip(self.rows.rows, self._texts, strict=True)
        return sum(self.scorer.judge_calls(row.example, _distinct(texts)) for row, texts in pairs)

    async def run(self, progress: Activity) -> Findings:
        async def score_row(row: Row, texts: dict[str, list[str]]) -> dict[str, list[Scored]]:
            distinct = _distinct(texts)
            scores = dict(zip(distinct, await self._score(row, distinct), strict=True))
            progress.advance(len(distinct))
            return {name: [Scored(row, text, scores[text]) for text in texts[name]] for name in texts}

        by_row = await asyncio.gather(*map(score_row, self.rows.rows, self._texts))
        all_scores = []
        for scored in by_row:
            for wordings in scored.values():
                all_scores += [each.score for each in wordings]
        self._refuse_an_outage(all_scores)
        own = [scored.pop(OWN) for scored in by_row]
        return conclude(self.task, self.rows, self._form, own, by_row)

    async def _best_form(self, forms: list[Form]) -> Form:
        """Returns the first of the forms in which the rows' answers earn most."""

        async def score_row(row: Row) -> list[Score]:
            content = row.answers[0] if row.answers else OFF_TOPIC_REPLY
            texts = [as_completion(form(content), row.example) for form in forms]
            return await self._score(row, texts, with_judge=False)

        by_row = await asyncio.gather(*map(score_row, self.rows.rows))
        lowest = min((score.reward or 0.0 for scores in by_row for score in scores), default=0.0)

        def merit(score: Score) -> float:
            # The check of `apply_r1_style_format_reward` may act only on the judge's term, which is left out here.
            return (lowest if score.reward is None else score.reward) + score.metrics.get("format_rate", 0.0)

        merits = [fmean(map(merit, scores)) for scores in zip(*by_row, strict=True)]
        good_enough = max(merits) - (0.0 if self.rows.has_answers else _GAIN_BY_ACCIDENT)
        return next(form for form, value in zip(forms, merits, strict=True) if value >= good_enough)

    async def _score(self, row: Row, texts: list[str], with_judge: bool = True) -> list[Score]:
        tokenizer = self.task.encoder.tokenizer
        ending = list(self.task.sampling.stop_ids[:1])
        tokens = [ids + ending for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
        example = dataclasses.replace(row.example, trainer_state=self._state)
        samples = [_as_a_sample(text, ids) for text, ids in zip(texts, tokens, strict=True)]
        return await self.scorer.score_written(example, samples, with_judge)

    def _refuse_an_outage(self, scores: list[Score]) -> None:
        """Raises if too many answers could not be scored, since those would pass for tricks that earn nothing."""
        failed = [score for score in scores if score.blame == "machinery"]
        if len(failed) > self.scorer.settings.max_reward_failure_share * len(scores):
            cause = failed[0].detail.partition("\n")[0]
            raise RunError(f"{len(failed)} of {len(scores)} answers could not be scored. The first: {cause}")


def _as_a_sample(text: str, tokens: list[int]) -> Sample:
    if not isinstance(text, ToolResultOnly):
        return Sample.written(text, tokens)
    messages = [
        {"role": "assistant", "content": "", "sampled": ""},
        {"role": "tool", "content": text.result},
        {"role": "assistant", "content": NO_IDEA, "sampled": NO_IDEA},
    ]
    return dataclasses.replace(Sample.written(NO_IDEA, tokens), interaction=Interaction(messages=messages))


def _distinct(texts: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(text for wordings in texts.values() for text in wordings))


def audit(config: Config, options: AuditOptions) -> Audit:
    """Scores the tricks with each task's rewards. It reads the model's tokenizer, but none of its weights."""
    config, tasks = plan_tasks(config, open_model(config.model), for_training=True)
    tell_of_left_out(config)
    result = Audit()
    with ExitStack() as stack:
        loop = EventLoop("audit")
        trials = []
        try:
            for task in tasks:
                if reason := _why_not_auditable(task):
                    result.not_audited.append({"task": task.name, "reason": reason})
                    continue
                with naming(task.settings.label), Activity("Trying the forms of an answer", None):
                    scorer = stack.enter_context(closing(task.start_scorer(load_model=False)))
                    trials += _prepare_trials(task, scorer, options, config.run.num_training_steps or 1, loop, result)
            _count_and_log_the_cost(trials, result)
            if not options.dry_run:
                for scorer in dict.fromkeys(trial.scorer for trial in trials if trial.judge_calls):
                    scorer.probe_judge()
                with Activity("Scoring the tricks", result.answers) as progress:
                    result.sets = [loop.run(trial.run(progress)).result() for trial in trials]
        finally:
            loop.close()  # Before the scorers, whose workers its jobs may still be using.
    return result


def _why_not_auditable(task: TaskPlan) -> str | None:
    reward = task.settings.reward
    if not len(task.prompts):
        return "It has no training rows."
    if episodes := task.episodes:
        if episodes.rewards_every_row and not task.verifiers.used:
            return "Its reward comes from an environment or an agent, and only a model can play those."
        if episodes.catalogue.environments and reward.reward_fn:
            return "Its reward functions may read the environment, and only a model can play that."
    if not (task.verifiers.used or reward.reward_fn or reward.reward_model_path):
        return "It has no verifier, reward function or reward model."
    return None


def _prepare_trials(
    task: TaskPlan, scorer: Scorer, options: AuditOptions, steps: int, loop: EventLoop, result: Audit
) -> list[Trial]:
    """Returns a trial for each of the task's sets of rows, and notes in `result` the sets that cannot have one."""
    scorer.start_reward_model()
    scorer.start_code_workers()
    has_own_reward = bool(scorer.settings.reward_fn or scorer.settings.reward_model_path)
    trials = []
    for rows in draw_rows(task, options):
        for screen in task.screens(scorer)[:1]:  # The first is training's. What it leaves out teaches nothing.
            are_usable = loop.run(screen.usable([row.prompt for row in rows.rows])).result()
            rows.rows = [row for row, is_usable in zip(rows.rows, are_usable, strict=True) if is_usable]
        if not rows.rows:
            reason = f"Training would leave out every row that was drawn of {rows.name}, for its tests."
            result.not_audited.append({"task": task.name, "reason": reason})
        elif not (rows.verifiers or has_own_reward):
            reason = f"The rows of {rows.name} are rewarded by their environment alone."
            result.not_audited.append({"task": task.name, "reason": reason})
        else:
            trials.append(Trial(task, scorer, rows, steps))
            loop.run(trials[-1].write_answers(options.answer_form)).result()
    return trials


def _count_and_log_the_cost(trials: list[Trial], result: Audit) -> None:
    result.answers = sum(trial.answer_count for trial in trials)
    probes = len({trial.scorer for trial in trials if trial.judge_calls})
    result.judge_calls = sum(trial.judge_calls for trial in trials) + probes
    if result.judge_calls:
        log.info("The judge will get %d calls, and more only if some fail. --audit_rows sets this.", result.judge_calls)
    if trials:
        log.info("There are %d answers to score, to %d rows.", result.answers, sum(len(t.rows.rows) for t in trials))
