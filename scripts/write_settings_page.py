"""Writes docs/reference/settings.md from the settings' declarations."""

from pathlib import Path

from open_rl.cli.check import CheckOptions
from open_rl.cluster.beaker_job import BeakerJob
from open_rl.cluster.job import Job
from open_rl.cluster.slurm_job import SlurmJob
from open_rl.config import PARTS
from open_rl.engines.settings import StandaloneOptions
from open_rl.server.settings import ServerOptions
from open_rl.settings import declared, default_of

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "settings.md"
INTRODUCTION = """# Settings

<!-- Written by scripts/write_settings_page.py. -->

A setting has one name: in a YAML file, as a flag, and as a keyword of `fit()`. Flags win over the file, and the last
flag wins. They take `--a 1`, `--a=1`, a bare `--a` for true, `--no_a`, `null` for unset, and lists separated by spaces.
Paths start from the working folder.

A setting of a feature that the run does not use is refused. Some that are harmless only get a notice at the start, such
as another trainer's flags under `like`, or bounds for clipping while a step has only one update.

A YAML file may have 1 MiB, 20,000 values and 32 levels of nesting, counted with its anchors written out.

## Variables and secrets

`${env:NAME}` in any setting is that variable's value, read where the run starts. In a shell, put it in single quotes.
A variable that is unset or empty is refused, except by `launch` and `check --settings_only`. Only the reference is
stored or sent, and messages show it in place of a value of 6 characters or more. The name of a folder, a model, a data
source or the run is still recorded where it says what a file or a metric belongs to.

A secret that is given by value works for a local run. `config.yaml`, logs, reports and trackers get `<secret>` in its
place, so give it again when you start from that `config.yaml`. `open-rl launch` refuses it. These are secrets:

- The credentials in a URL, and the values of a mapping called `headers`, but for `Content-Type` and its like.
- Text under a name that ends in `password`, `secret`, `credentials`, `auth`, `authorization`, `cookie` or `webhook`.
  The name may be a mapping's key, a callback's field, a flag in a command, or a parameter in a URL.
- Text under a name that has `api_key`, `access_token`, `service_token`, `hf_token` or their like in it, unless it ends
  in `variable` or `file`.
- Under any other name that ends in `token`, a word of 8 or more characters, or of 6 with a digit. The model's own are
  none: `stop_token`, `eos_token` and their like, or a value such as `<|end|>`.
- Under any other name that ends in `key`, 16 or more mixed letters and digits that are no `snake_case` name.

Give any other secret by `${env:NAME}`. A new secret does not make [another run](runs.md#when-something-has-changed).
Any other variable's new value does, so the run stores a short digest of it, unless the setting's or the variable's
name marks it as a secret by the rule above. What your own code prints or returns is not filtered; its errors are.
"""
COMMANDS = {
    CheckOptions: "check",
    Job: "launch",
    BeakerJob: "launch --backend beaker",
    SlurmJob: "launch --backend slurm",
    ServerOptions: "serve",
    StandaloneOptions: "engine",
}


def shown_default(field):
    default = default_of(field)
    if default in (None, [], {}):
        return ""
    text = str(default).lower() if isinstance(default, bool) else str(default)
    return "`" + text.replace("\n", r"\n") + "`"  # A line break would end the table.


def meaning_of(field):
    meaning = field.metadata["help"].replace("<", "&lt;").replace("|", r"\|")
    choices = field.metadata["choices"]
    return f"{meaning} One of {', '.join(choices)}." if choices else meaning


def page():
    lines = [INTRODUCTION]
    for part in (*PARTS.values(), *COMMANDS):
        title = f"Options of `open-rl {COMMANDS[part]}`" if part in COMMANDS else part.__doc__
        lines += [f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for field in declared(part):
            if part in (BeakerJob, SlurmJob) and field in declared(Job):
                continue
            lines.append(f"| `{field.name}` | {shown_default(field)} | {meaning_of(field)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
