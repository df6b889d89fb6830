from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, setting

ANSWER = "{answer}"
"""Where a form has its answer."""


@dataclass
class AuditOptions(Settings):
    """Options of audit"""

    json: bool = setting(False, "Print the findings as JSON.")
    audit_rows: int | None = setting(
        None, "How many rows to try for each source and verifier. Unset, it is 64, or 16 for a judge.", minimum=1
    )
    answer_form: str | None = setting(
        None, f"How your reward wants an answer written, such as 'FINAL[{ANSWER}]'. Unset, the usual forms are tried."
    )
    answer_column: str | None = setting(
        None, "The column that holds a right response. Unset, it is the ground truth, where that is an answer."
    )
    dry_run: bool = setting(False, "Only say how many answers would be scored, and how many calls a judge would get.")

    def check(self) -> None:
        if self.answer_form is not None and ANSWER not in self.answer_form:
            raise InputError(f"--answer_form must have {ANSWER} where the answer goes, as in 'FINAL[{ANSWER}]'.")
