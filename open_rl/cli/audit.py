"""`open-rl audit`"""

import contextlib
import json
import sys

from open_rl.audit.settings import AuditOptions
from open_rl.cli.flags import config_from, describe_settings, take_options
from open_rl.config import PARTS
from open_rl.errors import InputError, RunError
from open_rl.secrecy import for_people, scrubbed


def describe_options() -> str:
    return describe_settings([AuditOptions, *PARTS.values()])


def run(arguments: list[str]) -> None:
    arguments, options = take_options(arguments, AuditOptions)
    config = config_from(arguments)
    if config.supervised.is_used:
        raise InputError(
            "SFT and DPO learn from no reward, so there is none to audit. Give a config with objective rl."
        )

    from open_rl.audit.summary import as_json, as_text, complaint
    from open_rl.audit.trial import audit
    from open_rl.terminal.display import reporting

    # With reward_workers 0, what a function prints would be mixed with the result.
    with reporting(), contextlib.redirect_stdout(sys.stderr):
        result = audit(config, options)
    if options.json:
        print(scrubbed(json.dumps(as_json(result), indent=2)))
    elif text := as_text(result):
        print(for_people(text))
    if found := complaint(result):
        raise RunError(found)
