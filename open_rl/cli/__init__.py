"""The `open-rl` command. Each subcommand is a module with `run(arguments)`, imported only when it is called."""

import importlib
import os
import sys
import traceback

from open_rl.errors import InputError, RunError, Stopped, suggest
from open_rl.secrecy import for_people
from open_rl.terminal.output import outlasting_the_terminal

_HELP_FLAGS = ("-h", "--help")
_SETTINGS = "[CONFIG.yaml] [--setting VALUE ...]"
COMMANDS = {
    "train": (_SETTINGS, "Train, or resume when output_dir holds this run."),
    "check": (_SETTINGS, "Validate settings and data without loading weights, and print the plan."),
    "audit": (f"{_SETTINGS} [--json]", "Score cheap tricks with the run's rewards, before any training."),
    "eval": (_SETTINGS, "Evaluate a model on the eval sets, and print the metrics as JSON."),
    "export": (
        "RUN_DIR OUT [--step N] [--adapter | --model_name_or_path BASE]",
        "Write a checkpoint as a Hugging Face folder.",
    ),
    "data": (
        "SOURCE [AMOUNT] | CONFIG.yaml [--setting VALUE ...]",
        "Print the rows as they are understood, as JSON Lines.",
    ),
    "score": (
        "FILE [--verifier NAME | --reward_fn F]",
        "Score the completions in a file, and print them with rewards.",
    ),
    "compare": ("A [B ...] [--vs B ...] [--json]", "Say whether one run, step or eval is better than another."),
    "samples": ("RUN_DIR [--text WORDS] [--option VALUE ...]", "Search a run's stored samples."),
    "report": ("RUN_DIR ...", "Write report.html, with curves and samples."),
    "serve": ("[--setting VALUE ...]", "Serve Tinker's API, for training loops of your own."),
    "engine": ("MODEL [--option VALUE ...] [-- VLLM_ARGUMENT ...]", "Start a vLLM server for vllm_server_urls."),
    "launch": ("[--backend slurm] [OPTIONS] -- COMMAND", "Submit a command to Beaker or Slurm."),
}


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in (*_HELP_FLAGS, "help"):
            print(_overview())
        elif name == "--version":
            from importlib.metadata import version

            print(version("open-rl"))
        elif name not in COMMANDS:
            raise InputError(f"Unknown command {name}.{suggest(name, COMMANDS)} The commands: {', '.join(COMMANDS)}.")
        else:
            _run_command(name, rest)
    except (InputError, RunError) as error:
        _complain(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stop:
        _complain(f"stopped by {stop.signal.name}.")
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain of the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        # A traceback may quote a secret or a model's text.
        with outlasting_the_terminal():
            print(for_people(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return 0


def _run_command(name: str, arguments: list[str]) -> None:
    """Runs the command, or prints its help."""
    command = importlib.import_module(f"open_rl.cli.{name}")
    own_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if name == "train" and len(arguments) == 2 and arguments[0] in _HELP_FLAGS:
        print(command.describe_group(arguments[1]))
    elif any(flag in own_arguments for flag in _HELP_FLAGS):
        usage, purpose = COMMANDS[name]
        print(f"usage: open-rl {name} {usage}\n\n{purpose}\n\n{command.describe_options()}")
    else:
        command.run(arguments)


def _complain(text: str) -> None:
    with outlasting_the_terminal():
        print(f"open-rl: {text}", file=sys.stderr)


def _overview() -> str:
    commands = "\n".join(f"  {name:8}{purpose}" for name, (_, purpose) in COMMANDS.items())
    return (
        "usage: open-rl COMMAND ...\n\nReinforcement learning for language models.\n\n"
        f"{commands}\n\nTry `open-rl train quickstart`. `open-rl COMMAND --help` says more."
    )
