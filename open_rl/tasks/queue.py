"""Decides which tasks' prompts each step gets, and keeps them sampled ahead of training.

Each task has a queue of its own, and a step takes its quota from each. So a slow task keeps its share. A step's quota
is settled before any of its groups could begin, which is why none ever waits too long for its step.
"""

import asyncio
import functools
import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from statistics import fmean

from open_rl.data.prompts import MixedPrompts
from open_rl.errors import suggest
from open_rl.processes.stopwatch import Stopwatch
from open_rl.stored.forms import QueueForm, SamplesForm
from open_rl.tasks.mix import Mix, Quota
from open_rl.tasks.producer import Producer
from open_rl.tasks.step_metrics import step_metrics
from open_rl.tasks.stored_groups import group_form, group_from
from open_rl.tasks.stream import PromptStream, check_prompt_weights
from open_rl.tasks.task import Task
from open_rl.tasks.task_queue import TaskQueue
from open_rl.types import Group

log = logging.getLogger(__name__)


class GroupQueue:
    """The queues of all tasks that are trained on. Only the first rank takes groups, and the others copy its state."""

    def __init__(self, tasks: list[Task], seed: int, total_steps: int, stopwatch: Stopwatch) -> None:
        trained = [task for task in tasks if len(task.prompts)]
        self.settings = trained[0].settings
        """The first task's. Read from it only the settings that all tasks share."""
        self.tasks = {task.name: task for task in tasks}
        self.prompts = MixedPrompts([task.prompts for task in trained])
        self.by_task = {
            task.name: TaskQueue(task, PromptStream(task.prompts, seed, number)) for number, task in enumerate(trained)
        }
        self.mix = Mix({task.name: task.weight for task in trained}, self.settings.num_unique_prompts_rollout)
        self._total_steps = total_steps
        self._stopwatch = stopwatch
        # The producer's thread fills the queues while the trainer's steers them.
        self._lock = threading.RLock()
        self._step = 0
        self._episodes = 0
        self._owed: dict[str, float] = {}
        self._quotas: deque[Quota] = deque()
        """The quota of this step, and those of the later steps that are settled."""
        self._policy_step = 0
        """The step of the engine's weights. It is behind `_step` while a step trains."""
        self._wanted: Counter[str] = Counter()
        """How many groups each task's queue should hold."""
        self._rounds: list[list[int]] = []
        """The positions of the current step's groups. With `active_sampling` it takes them in several rounds."""
        self._replayed: deque[list[tuple[int, Group]]] | None = None
        """The rounds of a resumed step that are yet to be taken: each group, with its position."""
        self._given_up = 0
        """How many groups have been dropped as too stale since the last step."""
        self._has_reached_cap = False

    # Steering

    def set_sampling(self, changes: Mapping[str, float | None], task: str | None) -> None:
        if task is not None and task not in self.by_task:
            known = ", ".join(self.by_task)
            raise ValueError(
                f"set_sampling takes one of the tasks {known}, but got {task}.{suggest(task, self.by_task)}"
            )
        controls = [queue.sampling for name, queue in self.by_task.items() if task in (None, name)]
        held = [control.held_after(changes) for control in controls]  # A refusal changes no task.
        for control, own in zip(controls, held, strict=True):
            control.held = own

    def set_prompt_weights(self, weights: Mapping[int, float]) -> None:
        check_prompt_weights(weights, self.prompts.row_count)
        with self._lock:
            for queue in self.by_task.values():
                rows = queue.task.prompts.row_range
                queue.stream.set_weights({row: weight for row, weight in weights.items() if int(row) in rows})

    # A step

    def missing(self, groups: list[Group]) -> dict[str, int]:
        """Returns how many more groups of each task the step needs, beyond `groups`. With no groups, a step begins.

        With `active_sampling`, a filtered group is replaced by one of its own task, until the cap is reached.
        """
        with self._lock:
            if not groups:
                self._rounds = []
            if self._replayed is not None:
                return Counter(group.prompt.task for _, group in self._replayed[0]) if self._replayed else {}
            if not groups:
                return self._begin_step()
            return self._replacements(groups) if self.settings.active_sampling else {}

    def samples_in(self, counts: Mapping[str, int]) -> int:
        return sum(count * self.tasks[name].group_size for name, count in counts.items())

    def _available(self) -> list[str]:
        return [name for name, queue in self.by_task.items() if not queue.stream.is_exhausted]

    def _begin_step(self) -> dict[str, int]:
        available = self._available()
        while self.mix.shares(available):
            self._settle_quotas()
            if counts := {name: count for name, count in self._quotas[0].counts.items() if name in available}:
                return counts
            self._quotas.popleft()  # Its tasks' rows have all been retired since.
        return {}

    def _settle_quotas(self) -> None:
        """Decides the quotas of this step and of every later one that a group begun now could be trained in."""
        steps_left = max(1, self._total_steps - self._step)
        available = self._available()
        # Steps that have not begun give the places of a task with no rows left to the others, which only gain by that.
        begun = self.settings.async_steps
        if begun and any(quota.counts.keys() - available for quota in itertools.islice(self._quotas, begun, None)):
            self._quotas = deque(itertools.islice(self._quotas, begun))
        while len(self._quotas) < min(self.settings.most_steps_stale + 1, steps_left):
            self._quotas.append(self.mix.next_quota(self._quotas[-1].owed if self._quotas else self._owed, available))

    def _replacements(self, groups: list[Group]) -> dict[str, int]:
        """Returns how many groups each task must sample in place of its filtered ones, within the cap."""
        wanted = self.settings.num_unique_prompts_rollout
        missing = Counter(self._quotas[0].counts)
        missing.subtract(group.prompt.task for group in groups if not self._is_filtered(group))
        available = self._available()
        short_tasks = _interleaved({name: count for name, count in missing.items() if name in available})
        room = wanted * self.settings.active_sampling_cap - len(groups)
        if short_tasks and not room and not self._has_reached_cap:
            self._has_reached_cap = True
            log.warning(
                "Active sampling found %d of %d groups with differing rewards in %d prompts, and trains on "
                "those. Raise active_sampling_cap, or use prompts nearer the model's level.%s",
                wanted - len(short_tasks),
                wanted,
                len(groups),
                f" These tasks are short: {', '.join(dict.fromkeys(short_tasks))}." if len(self.by_task) > 1 else "",
            )
        return Counter(short_tasks[:room])

    def _is_filtered(self, group: Group) -> bool:
        return self.tasks[group.prompt.task].filters and group.has_equal_rewards

    async def take(self, counts: Mapping[str, int], producer: Producer) -> list[Group]:
        """Returns `counts` scored groups of each task. The tasks alternate, so that each mini-batch has the mix."""
        if self._replayed:
            await self._screen_replayed(producer)
            return self._take_replayed()
        with self._stopwatch.measure("trainer_waiting_for_data"):
            await self._fill_all(counts, producer)
            chosen = {}
            for name, count in counts.items():
                chosen[name] = await self.by_task[name].choose(count, self._later_places(name))
                with self._lock:
                    self.by_task[name].take([queued.position for queued in chosen[name]])
                    self._wanted[name] -= count
        remaining = {name: iter(own) for name, own in chosen.items()}
        taken = [next(remaining[name]) for name in _interleaved(counts)]
        self._rounds.append([queued.position for queued in taken])
        return await producer.collect([queued.group for queued in taken], self._stopwatch)

    def refuse_failures(self, groups: list[Group], producer: Producer) -> None:
        """Judges each task by a whole step's worth of its latest groups, so one bad row cannot stop a small task."""
        wanted = self.settings.num_unique_prompts_rollout
        scores = {}
        for name, queue in self.by_task.items():
            own = [[sample.score for sample in group.samples] for group in groups if group.prompt.task == name]
            latest = [*queue.recent_scores, *own][-max(wanted, len(own)) :]
            if own and len(latest) >= wanted:
                scores[name] = [score for of_a_group in latest for score in of_a_group]
        producer.refuse_failures(groups, scores)

    async def sample_ahead(self, producer: Producer) -> None:
        """Begins the groups that the engine's new weights allow, before the next step asks for them."""
        if self.settings.async_steps and self._step < self._total_steps and (counts := self.missing([])):
            await self._fill_all(counts, producer)

    async def _fill_all(self, counts: Mapping[str, int], producer: Producer) -> None:
        """Fills the queues for these groups and for the steps ahead."""
        with self._lock:
            self._policy_step = self._step
            producer.epochs_done = self._epochs_done()
            self._wanted = Counter(counts)
            for quota in list(self._quotas)[1 : self.settings.async_steps + 1]:
                self._wanted.update(quota.counts)
            for queue in self.by_task.values():
                self._given_up += queue.give_up_older_than(self._step - self.settings.most_steps_stale)
        # All tasks' groups must begin in one go, so nothing is awaited between the last look and the filling.
        while await self._screen(list(self.by_task), producer):
            pass
        for name in self.by_task:
            self._fill(name, producer)
        for name, count in counts.items():
            if (screen := producer.screen_of(name)) and self._step + 1 < self._total_steps:
                with self._lock:
                    producer.run(screen.prepare(self.by_task[name].next_prompts(count)))

    async def _screen(self, names: list[str], producer: Producer) -> bool:
        """Screens the rows that these tasks are about to sample. Returns whether there were any."""
        for name in names:
            if screen := producer.screen_of(name):
                with self._lock:
                    positions = self.by_task[name].unscreened(self._wanted[name])
                if positions:
                    await self.by_task[name].screen(positions, screen)
                    return True
        return False

    def _fill(self, name: str, producer: Producer) -> None:
        with self._lock:
            groups = self.by_task[name].fill(self._wanted[name], producer, self._policy_step)
        # The embedded engine's rounds must not depend on when a reward arrives, so only an asynchronous run does this.
        if self.settings.active_sampling and self.settings.async_steps:
            for group in groups:
                group.scored.add_done_callback(functools.partial(self._replace_if_equal, name, producer))

    def _replace_if_equal(self, name: str, producer: Producer, scored: asyncio.Task[Group]) -> None:
        if not (scored.cancelled() or scored.exception()) and self._is_filtered(scored.result()):
            self._fill(name, producer)
            if producer.screen_of(name):
                producer.run(self._screen_and_fill(name, producer))

    async def _screen_and_fill(self, name: str, producer: Producer) -> None:
        """Refills a queue in the background. Its error may be lost: the next step finds the same bad rows."""
        while await self._screen([name], producer):
            self._fill(name, producer)

    def _later_places(self, name: str) -> Callable[[int], int] | None:
        """Returns the `later_places` of `TaskQueue.choose`, or None where no group may overtake another."""
        most_stale = self.settings.most_steps_stale
        if most_stale == self.settings.async_steps:
            return None
        later_counts = [quota.counts.get(name, 0) for quota in itertools.islice(self._quotas, 1, None)]
        # At index n: how many of this task's groups the next n steps take.
        taken_within = list(itertools.accumulate(later_counts, initial=0))

        def later_places(policy_step: int) -> int:
            steps_until_too_stale = policy_step + most_stale - self._step
            return taken_within[min(steps_until_too_stale, len(later_counts))]

        return later_places

    def finish_step(self, groups: list[Group]) -> dict[str, float]:
        """Moves the state past these groups, marks those that are filtered, and returns the step's metrics."""
        with self._lock:
            for group in groups:
                group.is_filtered = self._is_filtered(group)
                self._retire_if_solved(group)
                self.by_task[group.prompt.task].recent_scores.append([sample.score for sample in group.samples])
            left_out = sum(queue.finish_step() for queue in self.by_task.values())
            quota = self._quotas.popleft()
            metrics = step_metrics(groups, self.by_task, quota.shares, self._step)
            if any(task.has_tests for task in self.tasks.values()):
                metrics["batch/bad_rows"] = left_out
            self._owed = quota.owed
            self._step += 1
            self._episodes += sum(len(group.samples) for group in groups)
            self._replayed = None
            metrics |= {"episode": self._episodes, "epoch": self._epochs_done(), "training_step": self._step}
            metrics["stale_results_dropped"] = self._given_up
            self._given_up = 0
            return metrics

    def _retire_if_solved(self, group: Group) -> None:
        queue = self.by_task[group.prompt.task]
        settings = queue.task.settings
        if settings.no_resampling_by_reward:
            rate = queue.task.share_of_highest_reward(group)
        else:
            rate = fmean(sample.score.correct for sample in group.samples)
        if settings.no_resampling_pass_rate and rate >= settings.no_resampling_pass_rate:
            queue.stream.solved.add(group.prompt.row)

    def _epochs_done(self) -> float:
        return sum(queue.position for queue in self.by_task.values()) / len(self.prompts)

    # State

    def state_dict(self) -> QueueForm:
        tasks = {}
        for name, queue in self.by_task.items():
            tasks[name] = queue.to_form(self.mix.held.get(name), self._owed.get(name, 0.0))
        return {"step": self._step, "episodes": self._episodes, "tasks": tasks}

    def load_state_dict(self, state: QueueForm) -> None:
        """A new stage may have other tasks."""
        self._step = state["step"]
        self._episodes = state["episodes"]
        forms = {name: form for name, form in state["tasks"].items() if name in self.by_task}
        for name, form in forms.items():
            self.by_task[name].load(form)
        self._owed = {name: form["owed"] for name, form in forms.items()}
        self.mix.set_weights({name: form["held_weight"] for name, form in forms.items()})

    def begin_stage(self, has_new_data: bool) -> None:
        """Goes back to the streams' starts, which another seed or other data has made new streams."""
        self._owed = {}
        for queue in self.by_task.values():
            queue.move_to(0, [])
            if has_new_data:
                queue.stream.forget_rows()
                self.mix.held = {}

    def samples_form(self, groups: list[Group]) -> SamplesForm:
        """Returns the current step's groups, for a checkpoint that is saved between two updates."""
        remaining = iter(groups)
        rounds = [[group_form(position, next(remaining)) for position in positions] for positions in self._rounds]
        with self._lock:
            passed_over = {name: queue.passed_over_by_this_step() for name, queue in self.by_task.items()}
        return {"rounds": rounds, "passed_over": passed_over}

    def replay(self, samples: SamplesForm) -> None:
        """Makes these the next step's groups, since the weights that sampled them are gone."""
        self._replayed = deque()
        for stored in samples["rounds"]:
            groups = []
            for form in stored:
                _, prompt = self.by_task[form["task"]].stream[form["position"]]
                groups.append((form["position"], group_from(form, prompt)))
            self._replayed.append(groups)
        for name, positions in samples["passed_over"].items():
            self.by_task[name].queue_again(positions)

    async def _screen_replayed(self, producer: Producer) -> None:
        """The rows that the stored step left out are counted with it."""
        assert self._replayed
        for name, queue in self.by_task.items():
            taken = [position for position, group in self._replayed[0] if group.prompt.task == name]
            if (screen := producer.screen_of(name)) and (gaps := queue.gaps_among(taken)):
                await queue.screen(gaps, screen)

    def _take_replayed(self) -> list[Group]:
        assert self._replayed
        stored = self._replayed.popleft()
        if not self._rounds:
            counts = Counter(group.prompt.task for _, group in stored)
            self._quotas = deque([self.mix.quota_of(counts, self._owed, self._available())])
        self._rounds.append([position for position, _ in stored])
        for position, group in stored:
            self.by_task[group.prompt.task].take([position])
        return [group for _, group in stored]


def _interleaved(counts: Mapping[str, int]) -> list[str]:
    """Returns each name as often as its count, spread evenly: {a: 2, b: 1} gives a, b, a."""
    places = [((index + 0.5) / count, name) for name, count in counts.items() for index in range(count)]
    return [name for _, name in sorted(places, key=lambda place: place[0])]
