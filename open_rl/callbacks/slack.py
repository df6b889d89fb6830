import logging
import os
import threading
from dataclasses import dataclass
from typing import ClassVar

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

    def post_attach(self) -> None:
        if not (self.webhook_url or os.environ.get(slack_notifier.SLACK_WEBHOOK_URL_ENV_VAR)):
            log.warning("send_slack_alerts is on, but SLACK_WEBHOOK_URL is not set, so no alert will be sent.")
            self.enabled = False

    def post_train(self) -> None:
        cause = self.rl.halt.cause
        if cause is None or isinstance(cause, Stopped):
            super().post_train()
        else:
            self.on_error(cause)

    def _post_message(self, msg: str) -> None:
        errors: list[str] = []

        def withhold(record: logging.LogRecord) -> bool:
            """The notifier logs a failure with the URL in it, which is a secret."""
            errors.append(type(record.exc_info[1]).__name__ if record.exc_info else "an error")
            return False

        thread = threading.Thread(target=super()._post_message, args=(msg,), daemon=True)
        slack_notifier.log.filters = [withhold]
        thread.start()
        thread.join(_SECONDS)
        with self.failing_softly():
            if errors or thread.is_alive():
                raise ConnectionError(errors[0] if errors else f"no answer in {_SECONDS} s")
