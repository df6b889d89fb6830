"""Asks an OpenAI-compatible server for one verdict, and says why there is none."""

import asyncio
import logging
import os
from typing import Any

import openai

from open_rl.errors import InputError, first_line
from open_rl.rewards.judge_address import find_judge, is_on_this_machine
from open_rl.rewards.outcome import Outcome
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verdict import Form, read_verdict
from open_rl.secrecy import HIDDEN, keep_secret

log = logging.getLogger(__name__)

REFUSED = "refused"
"""The failure of a request that the server turns down for what it holds, as a content filter does."""
UNREADABLE = "unreadable"
_REFUSAL_STATUSES = (400, 403, 413, 422, 451)


class JudgeClient:
    """Sends several requests at a time. OpenAI's client retries, and waits as long as Retry-After says."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        variable = settings.llm_judge_key_variable
        self.address = find_judge(str(settings.llm_judge_model), settings.llm_judge_url, variable)
        self._key = os.environ.get(self.address.key_variable or "", "").strip()
        keep_secret({self._key: HIDDEN})
        for name in ("httpx", "httpx2"):
            logging.getLogger(name).setLevel(logging.WARNING)  # Otherwise each request adds a line to the run's log.
        self.sends_schema = True
        self._temperature: float | openai.Omit = settings.llm_judge_temperature or 0
        self._closer: asyncio.Task | None = None

    async def verdict(self, messages: list[dict[str, Any]], form: Form, response: str) -> Outcome:
        """Returns the judge's verdict, or why there is none.

        `response` is the text that is judged, so that a verdict within it is not taken for the judge's.
        """
        if self._closer is None or self._closer.done():
            self._open()
        async with self._slots:
            try:
                return await self._read(messages, form, response)
            except openai.APITimeoutError:
                seconds = self._settings.llm_judge_timeout
                return Outcome(failure="timeout", detail=f"no verdict within {seconds:g} s (llm_judge_timeout)")
            except openai.APIStatusError as error:
                said = " ".join(self._without_key(error.response.text).split())[:200]
                if error.status_code in (401, 403) and not self._key:
                    said += " (it got no key; llm_judge_key_variable names the variable that holds one)"
                elif "context" in said:
                    said += " (llm_judge_max_context_length shortens what it is sent)"
                failure = REFUSED if error.status_code in _REFUSAL_STATUSES else "exception"
                return Outcome(failure=failure, detail=f"the judge answered {error.status_code}: {said}")
            except openai.APIConnectionError as error:
                return Outcome(failure="exception", detail=self._without_key(first_line(error.__cause__ or error)))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                detail = f"the judge's reply is no chat completion ({type(error).__name__})"
                return Outcome(failure="exception", detail=detail)

    def _open(self) -> None:
        """Opens a client for the running loop, whose end closes it."""
        settings = self._settings
        try:
            # A proxy cannot reach this machine's own addresses. No redirect takes the samples and the key elsewhere.
            connections = openai.DefaultAsyncHttpxClient(
                follow_redirects=False, trust_env=not is_on_this_machine(self.address.url)
            )
        except (ImportError, ValueError) as error:
            raise InputError(
                f"The judge cannot use the proxy of $HTTPS_PROXY, $HTTP_PROXY or $ALL_PROXY: {first_line(error)} "
                "Mend or unset that variable."
            ) from None
        self._client = openai.AsyncOpenAI(
            base_url=self.address.url.rstrip("/").removesuffix("/chat/completions"),
            api_key=self._key or "none",  # Left out, it would be taken from another variable.
            timeout=settings.llm_judge_timeout,
            max_retries=settings.llm_judge_retries,
            http_client=connections,
        )
        if self.address.key_variable != "OPENAI_API_KEY":
            # The client reads these from the environment too, and they are meant for OpenAI.
            self._client.organization = self._client.project = None
            self._client._custom_headers = {}
        self._slots = asyncio.Semaphore(settings.llm_judge_concurrency)
        self._closer = asyncio.create_task(_close_when_cancelled(self._client))

    async def _read(self, messages: Any, form: Form, response: str) -> Outcome:
        for _ in range(1 + self._settings.llm_judge_retries):
            choice = (await self._ask(messages, form)).choices[0]
            if choice.finish_reason == "content_filter" or choice.message.refusal:
                return Outcome(failure=REFUSED, detail="the judge or its content filter refused the text")
            if choice.finish_reason == "length":  # Whatever looks like a verdict so far may be a quotation.
                return Outcome(failure=UNREADABLE, detail="the judge used up its tokens. Raise llm_judge_max_tokens")
            if choice.message.content:
                reply = self._without_key(choice.message.content)
                value = read_verdict(reply, response, form)
                if value is None:
                    return Outcome(failure=UNREADABLE, detail=f"the judge gave no single {form.key}: {reply!r:.200}")
                return Outcome(value)
        # Thinking is never read for a verdict, since it quotes the sample and tries out grades.
        detail = "the judge's reply is empty. If its server takes all for reasoning, turn its reasoning parser off"
        return Outcome(failure=UNREADABLE, detail=detail)

    async def _ask(self, messages: Any, form: Form) -> Any:
        settings = self._settings
        temperature = self._temperature
        response_format: Any = form.response_format if self.sends_schema else openai.omit
        try:
            return await self._client.chat.completions.create(
                model=self.address.model,
                messages=messages,
                temperature=temperature,
                response_format=response_format,
                max_completion_tokens=settings.llm_judge_max_tokens or openai.omit,
                extra_headers={} if self._key else {"Authorization": openai.omit},
            )
        except openai.BadRequestError as error:
            is_our_choice = settings.llm_judge_temperature is None and temperature is not openai.omit
            if not (is_our_choice and "temperature" in error.response.text):
                raise
            if self._temperature is not openai.omit:
                log.info("The judge refuses temperature 0, so it is asked at its own. See llm_judge_temperature.")
            self._temperature = openai.omit
            return await self._ask(messages, form)

    def _without_key(self, text: str) -> str:
        # A stand-in such as "0" or "EMPTY" is no secret, and replacing it would garble the verdict.
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text


async def _close_when_cancelled(client: openai.AsyncOpenAI) -> None:
    async with client:
        await asyncio.Event().wait()
