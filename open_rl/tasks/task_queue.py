"""One task's groups, from when their sampling begins until a step takes them."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from open_rl.data.prompts import Prompt
from open_rl.errors import RunError
from open_rl.stored.forms import TaskQueueForm
from open_rl.tasks.producer import PendingGroup, Producer
from open_rl.tasks.screen import Screen
from open_rl.tasks.steering import SamplingControl
from open_rl.tasks.stream import PromptStream
from open_rl.tasks.task import Task
from open_rl.types import Score


class Queued(NamedTuple):
    position: int
    """The position of the group's prompt in the task's stream."""
    group: PendingGroup


class TaskQueue:
    """One task's groups that have begun and are not yet trained on, oldest first.

    It stores only how far into the stream training has got, and what callbacks have set. What was sampled ahead is
    sampled again after a resume, so no prompt is lost or trained on twice.
    """

    def __init__(self, task: Task, stream: PromptStream) -> None:
        self.task = task
        self.stream = stream
        self.sampling = SamplingControl(task.sampling, task.response_lengths)
        self.position = 0
        """Training has got this far."""
        self._passed_over: list[int] = []
        """Positions before that which are yet to be trained on, since younger groups overtook theirs."""
        self.recent_scores: deque[list[Score]] = deque(maxlen=task.settings.num_unique_prompts_rollout)
        """The scores of each of the latest groups that steps have finished with."""
        self._queue: list[Queued] = []
        self._queued_to = 0
        """The position in the stream from which new groups are drawn."""
        self._to_queue_again: deque[int] = deque()
        """Positions that are drawn before any new one: their groups got too stale, or were lost in a stop."""
        self._taken: list[int] = []
        """The positions of the current step's groups."""
        self._is_usable: dict[int, bool] = {}
        """The screen's verdict on each position that it has seen, until training has got past that."""

    # Filling

    def fill(self, wanted: int, producer: Producer, policy_step: int) -> list[PendingGroup]:
        """Begins groups until `wanted` are queued that may be trained on. Returns the new ones."""
        missing = self._missing(wanted)
        positions = [self._to_queue_again.popleft() for _ in range(min(missing, len(self._to_queue_again)))]
        upcoming = self._upcoming()
        if producer.screen_of(self.task.name):  # Then filling stops at the first row that is not yet screened.
            upcoming = itertools.takewhile(lambda position: position in self._is_usable, upcoming)
        positions += itertools.islice(upcoming, missing - len(positions))
        prompts = [self.stream[position] for position in positions]
        groups = producer.start(prompts, self.task.group_size, self.sampling.current, policy_step)
        for position, group in zip(positions, groups, strict=True):
            self._queue.append(Queued(position, group))
            self._queued_to = max(self._queued_to, position + 1)
        return groups

    def unscreened(self, wanted: int) -> list[int]:
        """Returns the positions that must be screened before `fill` can begin all that are missing."""
        count = max(0, self._missing(wanted) - len(self._to_queue_again))
        return [position for position in itertools.islice(self._upcoming(), count) if position not in self._is_usable]

    async def screen(self, positions: list[int], screen: Screen) -> None:
        usable = await screen.usable([self.stream[position][1] for position in positions])
        self._is_usable = dict(zip(positions, usable, strict=True)) | self._is_usable
        ahead = [is_usable for position, is_usable in self._is_usable.items() if position >= self._queued_to]
        if len(ahead) >= 2 * len(self.task.prompts) and not any(ahead):  # Those hold a whole epoch.
            raise RunError(f"Every row that the task {self.task.name} still draws is left out for its tests.")

    def next_prompts(self, count: int) -> list[Prompt]:
        return [self.stream[position][1] for position in itertools.islice(self._upcoming(), count)]

    def _missing(self, wanted: int) -> int:
        useful = sum(not self._will_be_replaced(queued) for queued in self._queue)
        most = wanted * self.task.settings.active_sampling_cap
        return max(0, min(wanted - useful, most - len(self._queue)))

    def _upcoming(self) -> Iterator[int]:
        """Yields the stream's next positions, but for those that are known to be left out."""
        return (each for each in self.stream.positions_from(self._queued_to) if self._is_usable.get(each, True))

    def _will_be_replaced(self, queued: Queued) -> bool:
        return self.task.settings.active_sampling and self.task.filters and queued.group.has_equal_rewards

    def give_up_older_than(self, policy_step: int) -> int:
        """Has those groups sampled again that no step has taken in time, and returns their number."""
        stale = [queued for queued in self._queue if queued.group.policy_step < policy_step]
        self._queue = self._queue[len(stale) :]
        for queued in stale:
            queued.group.cancel()
            self._to_queue_again.append(queued.position)
        return len(stale)

    # Taking

    async def choose(self, count: int, later_places: Callable[[int], int] | None) -> list[Queued]:
        """Returns the oldest groups, or with `later_places` the oldest that are ready, if the others can wait.

        `later_places` says how many groups later steps will take before those of a given policy step are too stale.
        """
        while later_places and len(self._queue) > count:
            ready = [each for each in self._queue if each.group.is_ready or not later_places(each.group.policy_step)]
            chosen = ready[:count]
            if len(chosen) == count and self._can_wait(chosen, later_places):
                return chosen
            if all(queued.group.is_ready for queued in self._queue[:count]):
                break
            unfinished = [queued.group.scored for queued in self._queue if not queued.group.is_ready]
            await asyncio.wait(unfinished, return_when=asyncio.FIRST_COMPLETED)
        return self._queue[:count]

    def _can_wait(self, chosen: list[Queued], later_places: Callable[[int], int]) -> bool:
        """Whether each group that is not chosen would still get a place in time."""
        positions = {queued.position for queued in chosen}
        # For each chosen group that is filtered, this very step will take one more.
        replacements = sum(self._will_be_replaced(queued) for queued in chosen)
        waiting = 0
        for queued in self._queue:
            if queued.position not in positions and not self._will_be_replaced(queued):
                waiting += 1
                if waiting > replacements + later_places(queued.group.policy_step):
                    return False
        return True

    def take(self, positions: list[int]) -> None:
        taken = set(positions)
        self._queue = [queued for queued in self._queue if queued.position not in taken]
        self._taken += positions
        self._queued_to = max(self._queued_to, max(positions) + 1)

    def finish_step(self) -> int:
        """Returns how many rows the step has gone past because they are left out."""
        self._passed_over = self.passed_over_by_this_step()
        self.position = self._end_of_step()
        self._taken = []
        past = [position for position in self._is_usable if position < self.position]
        verdicts = [self._is_usable.pop(position) for position in past]
        return verdicts.count(False)

    def gaps_among(self, positions: list[int]) -> list[int]:
        """Returns the positions that a stored step, which took these, has neither taken nor passed over."""
        last = max(positions, default=-1)
        drawn = itertools.takewhile(lambda position: position < last, self.stream.positions_from(self._queued_to))
        return sorted({*drawn} - {*positions, *self._to_queue_again})

    def passed_over_by_this_step(self) -> list[int]:
        waiting = [*(queued.position for queued in self._queue), *self._to_queue_again]
        end = self._end_of_step()
        return [position for position in waiting if position < end]

    def _end_of_step(self) -> int:
        return max(self.position, max(self._taken, default=-1) + 1)

    # State

    def to_form(self, held_weight: float | None, owed: float) -> TaskQueueForm:
        return {
            "position": self.position,
            "passed_over": list(self._passed_over),
            "held_sampling": dict(self.sampling.held),
            "held_weight": held_weight,
            "owed": owed,
            "solved": sorted(self.stream.solved),
            "weights": self.stream.weights_as_arrays(),
        }

    def load(self, form: TaskQueueForm) -> None:
        self.move_to(form["position"], form["passed_over"])
        self.sampling.held = dict(form["held_sampling"])
        self.stream.restore(form["solved"] if self.task.settings.no_resampling_pass_rate else [], *form["weights"])

    def move_to(self, position: int, passed_over: list[int]) -> None:
        self.position = self._queued_to = position
        self._is_usable = {}
        self._passed_over = list(passed_over)
        self.queue_again(passed_over)

    def queue_again(self, positions: list[int]) -> None:
        self._to_queue_again = deque(positions)
