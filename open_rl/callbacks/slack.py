import json
import logging
import os
import urllib.request
from dataclasses import dataclass
from typing import ClassVar
from urllib.error import HTTPError

from olmo_core.train.callbacks import SlackNotifierCallback, slack_notifier

from open_rl.callbacks.tracker import Tracker
from open_rl.errors import Stopped
from open_rl.secrecy import for_people

log = logging.getLogger(__name__)

_SECONDS = 15


@dataclass
class SlackAlerts(SlackNotifierCallback, Tracker):
    """OLMo-core's notifier, which here can neither stop a run nor hold up its end."""

    label: ClassVar[str] = "The Slack alert"
    priority: ClassVar[int] = -13

    @property
    def _url(self) -> str:
        return self.webhook_url or os.environ.get(slack_notifier.SLACK_WEBHOOK_URL_ENV_VAR, "")

    def post_attach(self) -> None:
        if not self._url:
            log.warning("send_slack_alerts is on, but SLACK_WEBHOOK_URL is not set, so no alert will be sent.")
            self.enabled = False

    def post_train(self) -> None:
        if self.rl.halt.cause is None or isinstance(self.rl.halt.cause, Stopped):
            super().post_train()

    def on_error(self, exc: BaseException) -> None:
        """Failures are left to `announce_failure`, which also hears of those that no callback lives to see."""

    def announce_failure(self, error: BaseException, run_name: str, step: int) -> None:
        if self.enabled and self._url and self.notifications != slack_notifier.SlackNotificationSetting.none:
            lines = for_people(str(error)).strip().splitlines() or [type(error).__name__]
            quoted = "\n".join(lines[: slack_notifier.EXC_LINE_LIMIT])
            self._send(f"failed with error:\n```\n{quoted}\n```", run_name, step)

    def _post_message(self, msg: str) -> None:
        self._send(msg, self.rl.settings["run_name"] or self.rl.settings["exp_name"], self.step)

    def _send(self, message: str, run_name: str, step: int) -> None:
        """Posts a message. OLMo-core's way has no time limit, overlooks a refusal, and logs the secret URL."""
        text = f"Run `{self.name or run_name}` {message}\nIt is at step {step:,}."
        if job := os.environ.get(slack_notifier.BEAKER_JOB_ID_ENV_VAR):
            text += f" Its Beaker job is {job}."
        body = json.dumps({"text": text}).encode()
        headers = {"Content-Type": "application/json"}
        with self.failing_softly():
            try:
                urllib.request.urlopen(urllib.request.Request(self._url, body, headers), timeout=_SECONDS).close()
            except Exception as error:
                problem = f"status {error.code}" if isinstance(error, HTTPError) else type(error).__name__
                raise ConnectionError(f"{problem}; check SLACK_WEBHOOK_URL") from None
