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
        cause = self.rl.halt.cause
        if cause is None or isinstance(cause, Stopped):
            super().post_train()
        else:
            self.on_error(cause)

    def _post_message(self, msg: str) -> None:
        """The notifier's own has no time limit, overlooks a refusal, and logs the URL, which is a secret."""
        text = f"Run `{self.name or self.rl.plan.config.run.name}` {msg}\nIt is at step {self.step:,}."
        if job := os.environ.get(slack_notifier.BEAKER_JOB_ID_ENV_VAR):
            text += f" Its Beaker job is {job}."
        body, headers = json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
        with self.failing_softly():
            try:
                urllib.request.urlopen(urllib.request.Request(self._url, body, headers), timeout=_SECONDS).close()
            except Exception as error:
                problem = f"status {error.code}" if isinstance(error, HTTPError) else type(error).__name__
                raise ConnectionError(f"{problem}; check SLACK_WEBHOOK_URL") from None
