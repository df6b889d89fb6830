"""`open-rl train`"""

from open_rl import cluster
from open_rl.cli.flags import config_from, describe_settings
from open_rl.run_folder import Result, RunFolder
from open_rl.support.files import read_jsonl
from open_rl.support.ranks import is_first_rank

describe_options = describe_settings

_SHOWN_ANSWERS = 3


def run(arguments: list[str]) -> None:
    result = cluster.start(config_from(arguments))
    if is_first_rank():
        print(summary(result))


def summary(result: Result) -> str:
    folder, lines = RunFolder(result.output_dir), []
    evals = [row for row in read_jsonl(folder.metrics) if "eval/pass_at_1" in row]
    if evals:
        ends = evals[:1] + evals[1:][-1:]
        labels = ["before" if row["step"] == 0 else "after" if row is evals[-1] else "first eval" for row in ends]
        lines.append("Held-out accuracy")
        for label, row in zip(labels, ends, strict=True):
            lines.append(f"  {label} (step {row['step']}): {row['eval/pass_at_1']:.1%}")
        rounds = [read_jsonl(folder.evals / f"step{row['step']}.jsonl") for row in ends]
        samples = list(zip(*rounds, strict=False))
        for versions in samples[:: max(1, len(samples) // _SHOWN_ANSWERS)][:_SHOWN_ANSWERS]:
            lines.append(f"\n{_brief(versions[0]['messages'][-1]['content'])}")
            for label, sample in zip(labels, versions, strict=True):
                lines.append(f"  {label} ({'right' if sample['correct'] else 'wrong'}): {_brief(sample['completion'])}")
        lines.append("")
    if folder.report.exists():
        lines.append(f"Curves and samples are in {folder.report}")
    lines.append(f"The model is in {result.model_dir}" if result.model_dir else f"The run is in {folder.path}")
    return "\n".join(lines)


def _brief(text: str) -> str:
    """On one line, and without the control characters that would let a model write to the terminal."""
    text = "".join(character for character in " ".join(text.split()) if character.isprintable())
    return text if len(text) <= 110 else f"{text[:50]} ... {text[-55:]}"
