"""Which verifiers a row gets. Whatever could not be scored is refused here, before any sampling."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from open_rl.data.cells import as_text, structured
from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.rewards.choice import Key, right_letter
from open_rl.rewards.criteria import criteria_name
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import (
    ANSWER_MATCHING,
    CHOICE,
    DAPO,
    JUDGE,
    JUDGED,
    NAMES,
    PASSTHROUGH,
    RUBRIC,
    RUN_CODE,
    TRUTH_CHECKS,
    WITHOUT_TRUTH,
    verifier_name,
)
from open_rl.settings import Unused


class Check(NamedTuple):
    """One verifier that a row is checked with."""

    verifier: str
    truth: Any
    """Text, or a tuple of texts of which any is right."""
    label: str
    """The name that led to it, such as general-safety."""

    @property
    def function(self) -> str:
        """Its name in `VERIFIERS`."""
        return DAPO if self.label.startswith(DAPO) else self.verifier


class VerifierChoice:
    """Maps the names in the data to verifiers, and notes which of them the rows use."""

    def __init__(self, settings: RewardSettings) -> None:
        self.settings = settings
        self._default_label = settings.verifier or (JUDGE if settings.llm_judge_model else None)
        self._default = verifier_name(self._default_label) if self._default_label else None
        self._renamed = {old.lower(): new.lower() for old, new in (pair.split("=") for pair in settings.remap_verifier)}
        for new in self._renamed.values():
            verifier_name(new)
        self._unused_names = set(self._renamed)
        self._unused_criteria = {name.lower() for name in settings.llm_judge_criteria}
        self.used: set[str] = set()
        """The verifiers of the rows that were checked."""

    @property
    def uses_noted(self) -> tuple[int, int, int]:
        """Changes whenever a row is the first to use a verifier, a new name or a judge's criteria."""
        return len(self.used), len(self._unused_names), len(self._unused_criteria)

    def names(self, named: str | list[str] | None, usual: str | None = None) -> list[str]:
        return [verifier_name(label) for label in self._labels(named, usual)]

    def _labels(self, named: str | list[str] | None, usual: str | None) -> list[str]:
        """Returns a row's labels after `remap_verifier`. `named` is what it names, and `usual` what its layout has."""
        # Naming a judge implies `general`, but for rows that bring their own criteria.
        default = self.settings.verifier if usual == RUBRIC else self._default_label
        chosen = named or default or usual or []
        return [self._rename(name.lower()) for name in ([chosen] if isinstance(chosen, str) else chosen)]

    def _rename(self, name: str) -> str:
        old = name if name in self._renamed else verifier_name(name)
        self._unused_names.discard(old)
        if old not in self._renamed and name == "openai/gsm8k" and self.settings.gsm8k_needs_marker:
            return "strict_gsm8k"
        return self._renamed.get(old, name)

    def needs_answer(self, named: str | list[str] | None) -> bool:
        """Whether a row that names these verifiers needs a ground truth. It does if none is known for it yet."""
        if not self.settings.uses_verifiers:
            return False
        names = self.names(named)
        return not names or any(name not in WITHOUT_TRUTH for name in names)

    def checks(self, example: Example) -> list[Check]:
        """Returns the row's verifiers, each with its ground truth. Raises ValueError if they do not match up."""
        if not self.settings.uses_verifiers:
            return []
        labels = self._labels(example.verifier, example.usual_verifier)
        names = [verifier_name(label) for label in labels]
        truth = example.ground_truth
        if not names:
            raise ValueError(f"it names no verifier. Set verifier to one of {', '.join(NAMES)}, or set reward_fn")
        if len(names) == 1 and names[0] in (CHOICE, RUBRIC):
            own = example.truth_for.get(names[0], truth)
            return [Check(names[0], _for_verifier(names[0], own, example), labels[0])]
        if names == [JUDGE] and example.usual_verifier == RUBRIC:  # The criteria are its reference.
            return [Check(JUDGE, truth, labels[0])]
        truths = _as_list_of_truths(truth, names)
        if len(names) != len(truths):
            raise ValueError(f"it has {len(truths)} ground truths for {len(names)} verifiers. Give one for each")
        return [
            Check(name, _for_verifier(name, each, example), label)
            for name, each, label in zip(names, truths, labels, strict=True)
            if name != PASSTHROUGH
        ]

    def check(self, example: Example, place: str) -> None:
        """Refuses a row that cannot be scored, naming its `place`, and notes what it uses."""
        try:
            for name, truth, label in self.checks(example):
                truth = truth.letter if isinstance(truth, Key) else truth
                for answer in truth if isinstance(truth, tuple) else [truth]:
                    if not isinstance(answer, str) and name not in (*WITHOUT_TRUTH, *RUN_CODE):  # Tests are proved.
                        raise ValueError(f"the {name} verifier needs text as the ground truth, but got {answer!r:.80}")
                    if name in TRUTH_CHECKS:
                        TRUTH_CHECKS[name](answer)
                if name in JUDGED and not self.settings.llm_judge_model:
                    raise ValueError("it asks for a judge. Set llm_judge_model and llm_judge_url")
                if name == JUDGE:
                    self._unused_criteria.discard(criteria_name(label, self.settings.llm_judge_criteria))
                self.used.add(name)
        except ValueError as error:
            raise InputError(f"{place}: {str(error).rstrip('.')}.") from None

    def unused(self) -> Iterator[Unused]:
        """Yields the settings that no row has a use for. Call it once every row is checked."""
        settings = self.settings
        if self._unused_names and self._unused_names != self._renamed.keys():
            raise InputError(
                f"remap_verifier renames {min(self._unused_names)}, which no row names. Mend or remove it."
            )
        if self._unused_names:
            names = " and ".join(sorted(self._unused_names))
            yield Unused("remap_verifier", f"as it renames {names}, which no row names", "Mend or remove it.")
        if not self.used.intersection(JUDGED) and settings.llm_judge_model:
            yield Unused("llm_judge_model", "since no row is judged", f"Use remap_verifier OLD={JUDGE}.")
        elif self._unused_criteria:
            raise InputError(
                f"llm_judge_criteria has {min(self._unused_criteria)}, by which no row is judged. Mend or remove it."
            )
        if not self.used.intersection(RUN_CODE):
            for name in settings.changed():
                if name.startswith("code_"):
                    yield Unused(name, "since no row is checked by running code", "Remove it.", may_be_stored=True)
        if settings.verifier and self._default not in self.used and not self._is_default_renamed():
            reason = f"here, since every row names another ({', '.join(sorted(self.used))})"
            yield Unused("verifier", reason, f"Remove it, or use remap_verifier OLD={self._default}.")

    def _is_default_renamed(self) -> bool:
        return self.names(None) != [self._default]


def _as_list_of_truths(truth: Any, verifiers: list[str]) -> list[Any]:
    """Returns a row's ground truths, of which there should be one for each verifier."""
    if truth is None:
        return [None] * len(verifiers)
    if not isinstance(truth, list):
        return [truth]
    # Beside one such verifier, a list is one ground truth: several right answers, or several tests.
    if len(verifiers) == 1 and len(truth) > 1 and verifiers[0] in (*ANSWER_MATCHING, *RUN_CODE):
        return [truth]
    return truth


def _for_verifier(name: str, truth: Any, example: Example) -> Any:
    """Returns the ground truth in the form that this verifier takes."""
    if name == CHOICE:
        only = truth[0] if isinstance(truth, list) and len(truth) == 1 else truth
        return Key(right_letter(str(only)), example.options)
    if name == RUBRIC:
        return truth if isinstance(truth, str) else json.dumps(truth, default=str)
    if name in ANSWER_MATCHING and "target" in str(truth) and isinstance(mapping := structured(truth), dict):
        truth = as_text(mapping.get("target", truth))  # Search-R1's form.
    if name == "ifeval" and isinstance(truth, dict):
        return json.dumps(truth)
    if name in ANSWER_MATCHING and isinstance(truth, list):
        return tuple(answer for answer in truth if answer is not None) or None
    return truth
