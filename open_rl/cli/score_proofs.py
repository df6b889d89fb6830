"""Proves the tests of every row that `open-rl score` is given, before it scores any."""

import dataclasses
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from open_rl.data.cells import column_key
from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.processes.event_loop import EventLoop
from open_rl.rewards.code_prover import Proof, Prover
from open_rl.types import Score

log = logging.getLogger(__name__)

BAD_ROW = "bad_row"
_ROWS_AHEAD = 256


def prove_rows(rows: Iterable[tuple[str, Example]], prover: Prover, loop: EventLoop) -> dict[int, Score]:
    """Returns what stands in for the score of each row that is left out, by its number. `rows` have their places."""
    proofs = list(_proofs(rows, prover, loop))
    faults = [f"{place}: {proof.fault}" for place, proof in proofs if proof.fault]
    if len(faults) > (prover.settings.code_max_bad_row_share or 0) * len(proofs):
        raise InputError(
            f"{faults[0]}. {len(faults)} of {len(proofs)} rows are bad. To score the others, raise "
            "code_max_bad_row_share."
        )
    keeps_shown_rows = prover.settings.code_keep_shown_rows
    if shown := [place for place, proof in proofs if proof.shows_every_test and not keeps_shown_rows]:
        log.warning(
            "%d of %d rows get no reward, such as %s: its prompt shows every test, so copying would pass. "
            "Training and evals leave them out too. To score them, set code_keep_shown_rows.",
            len(shown),
            len(proofs),
            shown[0],
        )

    left_out = {}
    for number, (_, proof) in enumerate(proofs):
        if proof.fault:
            left_out[number] = Score(failure=BAD_ROW, extras={"fault": proof.fault})
        elif proof.shows_every_test and not keeps_shown_rows:
            left_out[number] = Score(failure=BAD_ROW, extras={"fault": "its prompt shows every test"})
        elif proof.failure:
            left_out[number] = Score(failure="sandbox", detail=proof.failure, blame="machinery")
    return left_out


def _proofs(rows: Iterable[tuple[str, Example]], prover: Prover, loop: EventLoop) -> Iterator[tuple[str, Proof]]:
    pending: deque[tuple[str, Future[Proof]]] = deque()
    for place, example in rows:
        # In LeetCodeDataset this column is the reference solution, but here it is the answer to be scored.
        columns = {name: cell for name, cell in example.columns.items() if column_key(name) != "completion"}
        pending.append((place, loop.run(prover.prove(dataclasses.replace(example, columns=columns)))))
        if len(pending) > _ROWS_AHEAD:
            oldest, proof = pending.popleft()
            yield oldest, proof.result()
    for place, proof in pending:
        yield place, proof.result()
