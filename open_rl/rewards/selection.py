"""Which verifiers a row gets. Whatever could not be scored is refused here, before any sampling."""

import json

from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import JUDGE, TRUTH_CHECKS, VERIFIERS, WITHOUT_TRUTH, verifier_name


class VerifierChoice:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._default = (
            verifier_name(settings.verifier) if settings.verifier else JUDGE if settings.llm_judge_model else None
        )
        self._renamed = {
            old.lower(): verifier_name(new) for old, new in (pair.split("=") for pair in settings.remap_verifier)
        }
        self._unused_names = set(self._renamed)
        self.used: set[str] = set()
        """The verifiers of the rows that were checked."""

    def names(self, named: str | list[str] | None, usual: str | None = None) -> list[str]:
        chosen = named or self._default or usual or []
        return [self._resolve(name) for name in ([chosen] if isinstance(chosen, str) else chosen)]

    def _resolve(self, name: str) -> str:
        old = name.lower() if name.lower() in self._renamed else verifier_name(name)
        self._unused_names.discard(old)
        return self._renamed.get(old, old)

    def needs_answer(self, named: str | list[str] | None) -> bool:
        return self._settings.uses_verifiers and not all(name in WITHOUT_TRUTH for name in self.names(named) or [""])

    def checks(self, example: Example) -> list[tuple[str, str]]:
        """Each verifier's name with its ground truth."""
        if not self._settings.uses_verifiers:
            return []
        names = self.names(example.verifier, example.usual_verifier)
        truth = example.ground_truth
        if not names:
            raise ValueError(f"it names no verifier. Set verifier to one of {', '.join(VERIFIERS)}, or set reward_fn")
        truths = truth if isinstance(truth, list) else [truth] * (len(names) if truth is None else 1)
        if len(names) != len(truths):
            raise ValueError(f"it has {len(truths)} ground truths for {len(names)} verifiers. Give one for each")
        truths = [
            json.dumps(each) if name == "ifeval" and isinstance(each, dict) else each
            for name, each in zip(names, truths, strict=True)
        ]
        return list(zip(names, truths, strict=True))

    def check(self, example: Example, place: str) -> None:
        try:
            for name, truth in self.checks(example):
                if not isinstance(truth, str) and name not in WITHOUT_TRUTH:
                    raise ValueError(f"the {name} verifier needs text as the ground truth, but got {truth!r:.80}")
                if name == JUDGE and not self._settings.llm_judge_model:
                    raise ValueError("it asks for a judge. Set llm_judge_model and llm_judge_url")
                if name in TRUTH_CHECKS:
                    TRUTH_CHECKS[name](truth)
                self.used.add(name)
        except ValueError as error:
            raise InputError(f"{place}: {str(error).rstrip('.')}.") from None

    def refuse_unused(self) -> None:
        """Once every row is checked."""
        for name in self._unused_names:
            raise InputError(f"remap_verifier renames {name}, which no row names. Mend or remove it.")
        if self._settings.llm_judge_model and JUDGE not in self.used:
            raise InputError(f"llm_judge_model has no effect, since no row is judged. Use remap_verifier OLD={JUDGE}.")
        if self._default and self._default not in self.used and self._default not in self._renamed:
            raise InputError(
                f"verifier has no effect, since every row names another ({', '.join(sorted(self.used))}). "
                f"Remove it, or use remap_verifier OLD={self._default}."
            )
