"""The flags that all of TRL's trainers treat alike."""

from pathlib import Path
from typing import Any

from open_rl.config.translation import Fixed, Translation
from open_rl.config.trl.flags import FIXED_WITH_LORA, SAME_HERE
from open_rl.settings import convert


def take_plain_flags(
    run: Translation, fixed: dict[str, Fixed], renamed: dict[str, tuple[str, Any]], has_dropout: bool
) -> None:
    """Takes the flags that are our settings, under their own name or another, and refuses those that we lack."""
    for name in SAME_HERE:
        if name in run.values:
            run.origins[name] = name
    _refuse_what_we_lack(run, fixed, has_dropout)
    run.give_renamed(renamed)


def _refuse_what_we_lack(run: Translation, always_fixed: dict[str, Fixed], has_dropout: bool) -> None:
    has_lora = run.setting("use_peft", bool, False)
    fixed_flags = always_fixed | FIXED_WITH_LORA if has_lora else always_fixed
    for flag in run.given(*fixed_flags):
        fixed = fixed_flags[flag]
        if fixed.value is None:
            is_as_here = run.flags[flag] in ("", "{}", {}, [])
        else:
            is_as_here = convert(flag, run.flags[flag], type(fixed.value)) == fixed.value
        if not is_as_here:
            run.refuse(flag, fixed.advice)
    if run.given("hub_token"):  # `refuse` would print it.
        run.problems.append("hub_token is not read. Set $HF_TOKEN, or run `hf auth login`.")

    if has_lora and has_dropout:
        if run.flag("lora_dropout", float):
            run.refuse("lora_dropout", "Dropout would part the trainer's log-probs from the sampler's. Set it to 0.")
        elif not (run.given("lora_dropout") or run.is_of_a_run):
            run.notes.append("lora_dropout (TRL's script has 0.05, and there is no dropout here)")


def translate_reporting(run: Translation) -> None:
    for tracker in run.flag("report_to", list[str], []):
        if tracker in ("wandb", "tensorboard"):
            run.give("with_tracking" if tracker == "wandb" else "with_tensorboard", True, "report_to")
        elif tracker != "none":
            run.notes.append(f"report_to {tracker}")
        elif run.is_of_a_run:
            run.give("with_tracking", False, "report_to")
            run.give("with_tensorboard", False, "report_to")

    folder = run.setting("output_dir", str)
    if folder and run.setting("push_to_hub", bool):
        run.preset["hf_repo_id"] = Path(folder).absolute().name
