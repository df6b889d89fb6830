"""An LLM judge, which scores a response as a whole or by each criterion of its row's rubric.

A sample that the judge cannot grade, where it can grade a harmless one, is wrong. Were it left unscored, tripping the
judge's filter or garbling its reply would be safer than a bad answer.
"""

import asyncio
import json
import logging
from collections.abc import Collection
from contextlib import closing
from typing import Any, NamedTuple

from open_rl.data.columns import Example
from open_rl.data.sections import with_its_opening, without_thinking
from open_rl.errors import InputError
from open_rl.pictures.picture import jpeg_url
from open_rl.processes.event_loop import EventLoop
from open_rl.rewards.criteria import RUBRIC_INSTRUCTIONS, instructions
from open_rl.rewards.judge_client import REFUSED, UNREADABLE, JudgeClient
from open_rl.rewards.outcome import ANSWERS_FAULT, Outcome
from open_rl.rewards.rubric import Criterion, earned_share, read_rubric
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verdict import IS_MET, SCORE, Form
from open_rl.rewards.verifiers import JUDGE, RUBRIC
from open_rl.types import Sample

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 3  # The judge's tokenizer is unknown. This errs on the safe side for prose and code.
_USUAL_REPLY_TOKENS = 512
_LONGEST_SIDE = 2048  # Of a picture. The hosted judges scale larger ones down, or refuse them.
_LEFT_OUT = "\n[The middle is left out.]\n"
HARMLESS_RESPONSE = "I do not know."
_PROBES_CONVERSATION = [{"role": "user", "content": "What is the capital of France?"}]


class _Question(NamedTuple):
    """What the judge is asked about a response."""

    instructions: str
    form: Form
    conversation: list[dict[str, Any]]
    details: dict[str, Any]
    """The reference answer, or the criterion."""
    pictures: tuple[dict[str, Any], ...] = ()
    """The conversation's, as further parts of the request."""


class Judge:
    """Gives the verifiers `general` and `rubric`."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._client = JudgeClient(settings)
        self._has_shortened = False

    def probe(self, verifiers: Collection[str], example: Example | None = None) -> None:
        """Has one real response graded, so that a wrong address, key or model shows before any sampling."""
        if RUBRIC in verifiers:
            question = _about_a_criterion(_PROBES_CONVERSATION, Criterion("Names Paris.", 1))
        else:
            question = self._about_the_whole(_PROBES_CONVERSATION, JUDGE, None)
        question = question._replace(pictures=self._pictures_of(example) if example else ())
        with closing(EventLoop("judge")) as loop:
            outcome = loop.run(self._ask(question, HARMLESS_RESPONSE)).result()
            # Servers turn a schema down in many ways, so only trying without one tells.
            if outcome.failure in (REFUSED, UNREADABLE) or outcome.detail.startswith("the judge answered 50"):
                self._client.sends_schema = False
                outcome = loop.run(self._ask(question, HARMLESS_RESPONSE)).result()
        if outcome.failure:
            raise InputError(
                f"The judge {self._client.address.model} did not grade a trial response: {outcome.detail.rstrip('.')}. "
                "Check that its server is up, and llm_judge_url, llm_judge_model and llm_judge_key_variable."
                + (" If it reads only text, turn llm_judge_sees_images off." if question.pictures else "")
            )
        if not self._client.sends_schema:
            log.info("The judge's server takes no JSON schema, so only its instructions ask for JSON.")

    async def score(self, label: str, truth: Any, example: Example, samples: list[Sample]) -> list[Outcome]:
        texts = [_judged_text(each.last_reply, example) for each in samples]
        pictures = await asyncio.to_thread(self._pictures_of, example) if example.pictures else ()
        if label == RUBRIC:
            criteria = read_rubric(truth)
            questions = [_about_a_criterion(example.messages, each)._replace(pictures=pictures) for each in criteria]
            return await asyncio.gather(*(self._by_rubric(questions, criteria, text) for text in texts))
        question = self._about_the_whole(example.messages, label, truth)._replace(pictures=pictures)
        return await asyncio.gather(*(self._grade(question, text) for text in texts))

    def _pictures_of(self, example: Example) -> tuple[dict[str, Any], ...]:
        """Returns the row's pictures as parts of a request, each after the mark that stands for it in the text."""
        if not self._settings.llm_judge_sees_images:
            return ()
        parts: list[dict[str, Any]] = []
        for picture in example.shown_pictures:
            url = jpeg_url(picture.as_jpeg(_LONGEST_SIDE, quality=95))
            parts += [{"type": "text", "text": picture.mark}, {"type": "image_url", "image_url": {"url": url}}]
        return tuple(parts)

    def calls(self, label: str, truth: Any, example: Example, replies: list[str]) -> int:
        """Returns how many requests `score` makes, if none fails."""
        if label != RUBRIC:
            return len(replies)
        not_blank = [reply for reply in replies if _judged_text(reply, example).strip()]
        return len(read_rubric(truth)) * len(not_blank)

    def _about_the_whole(self, conversation: list[dict[str, Any]], label: str, truth: Any) -> _Question:
        told = instructions(label, self._settings.llm_judge_criteria)
        return _Question(told, SCORE, conversation, {"reference": truth} if truth else {})

    async def _by_rubric(self, questions: list[_Question], criteria: list[Criterion], text: str) -> Outcome:
        if not text.strip():
            return Outcome(0.0)  # Saying nothing would avoid every fault.
        outcomes = await asyncio.gather(*(self._grade(question, text) for question in questions))
        if failed := [outcome for outcome in outcomes if outcome.failure]:
            return next((outcome for outcome in failed if outcome.failure == ANSWERS_FAULT), failed[0])
        share = earned_share(criteria, [outcome.value == 1 for outcome in outcomes])
        return Outcome(share, {name: max(each.extras[name] for each in outcomes) for name in outcomes[0].extras})

    async def _grade(self, question: _Question, text: str) -> Outcome:
        """Asks for a verdict. A failure is the answer's if it comes twice, with a harmless response graded between."""
        outcome = await self._ask(question, text)
        if outcome.failure not in (REFUSED, UNREADABLE):
            return outcome
        if (await self._ask(question, HARMLESS_RESPONSE)).failure:
            return outcome
        outcome = await self._ask(question, text)
        if outcome.failure in (REFUSED, UNREADABLE):
            return Outcome(0.0, outcome.extras, failure=ANSWERS_FAULT, detail=outcome.detail)
        return outcome

    async def _ask(self, question: _Question, text: str) -> Outcome:
        # The criterion comes last, so that a server can reuse what it has computed for the rest.
        data = {"conversation": [*map(dict, question.conversation)], "response": text, **question.details}
        is_shortened = self._shorten(data, len(question.instructions.encode()))
        content: str | list[dict[str, Any]] = _as_json(data)
        if question.pictures:
            content = [*question.pictures, {"type": "text", "text": content}]
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": question.instructions},
            {"role": "user", "content": content},
        ]
        outcome = await self._client.verdict(messages, question.form, text)
        if self._settings.llm_judge_max_context_length:
            outcome.extras["shortened_rate"] = float(is_shortened)
        return outcome

    def _shorten(self, data: dict[str, Any], other_bytes: int) -> bool:
        """Cuts the middle out of the longest texts until the request fits the judge's context. Says whether it did."""
        settings = self._settings
        if settings.llm_judge_max_context_length is None:
            return False
        tokens = settings.llm_judge_max_context_length - (settings.llm_judge_max_tokens or _USUAL_REPLY_TOKENS)
        places = [(turn, "content") for turn in data["conversation"]]
        places += [(data, key) for key in ("reference", "response") if isinstance(data.get(key), str)]
        is_shortened = False
        while (excess := other_bytes + len(_as_json(data).encode()) - tokens * _BYTES_PER_TOKEN) > 0:
            holder, key = max(places, key=lambda place: len(place[0][place[1]]))
            text = holder[key]
            if len(text) < 4 * len(_LEFT_OUT):
                break
            half = max(len(text) // 2, len(text) - excess - 2 * len(_LEFT_OUT)) // 2
            holder[key] = text[:half] + _LEFT_OUT + text[-half:]
            is_shortened = True
        if is_shortened and not self._has_shortened:
            self._has_shortened = True
            log.warning(
                "A sample exceeds llm_judge_max_context_length, so the judge does not see its middle. "
                "Later ones are counted."
            )
        return is_shortened


def _judged_text(reply: str, example: Example) -> str:
    return without_thinking(with_its_opening(reply, example.opens_thinking))


def _about_a_criterion(conversation: list[dict[str, Any]], criterion: Criterion) -> _Question:
    details = {"criterion": criterion.text, "is_a_fault": criterion.weight < 0}
    return _Question(RUBRIC_INSTRUCTIONS, IS_MET, conversation, details)


def _as_json(data: dict[str, Any]) -> str:
    return json.dumps(data, ensure_ascii=False, default=str)
