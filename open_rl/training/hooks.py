"""Runs callbacks' hooks so that an exception in one, on any rank, still lets every rank save.

After each hook the ranks compare notes, so they all learn of a failure at the same point of the step.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, is_distributed
from olmo_core.train.callbacks import Callback

from open_rl.errors import RunError
from open_rl.processes.halt import Halt
from open_rl.processes.ranks import for_other_ranks

log = logging.getLogger(__name__)

_BEFORE_THE_UPDATE = (
    "pre_train",
    "pre_epoch",
    "pre_load_batch",
    "post_score",
    "pre_step",
    "pre_first_update",
    "pre_optim_step",
)
_AFTER_THE_UPDATE = (
    "post_train_batch",
    "post_step",
    "pre_log_metrics",
    "log_metrics",
    "post_checkpoint_saved",
    "post_epoch",
    "post_train",
)
_HOOKS = _BEFORE_THE_UPDATE + _AFTER_THE_UPDATE
_AS_LONG_AS_ANY_HOOK = timedelta(hours=3)
# How long a rank that has failed waits for the others. They may be stuck in a collective that it never reached.
_PATIENCE_IN_A_HOOK = timedelta(seconds=120)
_PATIENCE_ELSEWHERE = timedelta(seconds=10)


class HookGuard:
    """Catches what hooks raise, and has the ranks agree on it."""

    def __init__(
        self,
        callbacks: dict[str, Callback],
        halt: Halt,
        position: Callable[[], object],
        after_hook: Callable[[str, str], None],
    ) -> None:
        """`position` says how far this rank's weights have got. Ranks can save together only if theirs are equal.

        `after_hook` is told the callback's name and the hook, each time that a user's code has run.
        """
        self._after_hook = after_hook
        self._names = {id(callback): name for name, callback in callbacks.items()}
        self._halt = halt
        self._position = position
        # A group of its own, so that these calls never pair up with a collective that a failed rank has skipped.
        self._group = dist.new_group(backend="gloo", timeout=_AS_LONG_AS_ANY_HOOK) if is_distributed() else None
        own = {(name, hook) for name, callback in callbacks.items() for hook in _HOOKS if overrides(callback, hook)}
        # Under torchrun, a rank may be given callbacks that others lack. Their errors wait for the next common hook.
        common = own.intersection(*all_gather_object(own))
        self._common = {(id(callbacks[name]), hook) for name, hook in common}
        """The hooks after which the ranks compare notes: those that all of them have."""
        self._failed: set[int] = set()
        """The ids of the callbacks that have raised on any rank."""
        self._unshared: BaseException | None = None
        """An error of this rank that the others do not know of yet."""
        self.failure: BaseException | None = None
        """The first error, once every rank knows of it. Other ranks hold a `RunError` with its traceback."""
        self.can_save = True

    def guarding(self, callback: Callback) -> Any:
        return _GuardedCallback(callback, self)

    def run(self, callback: Callback, hook: str, *arguments: Any) -> None:
        """Runs a hook. A failure before the update is raised at once. After it, the run halts when the step ends."""
        if id(callback) in self._failed and hook in _AFTER_THE_UPDATE:
            return
        try:
            with contextlib.nullcontext() if is_built_in(callback) else self._halt.interruptible():
                getattr(callback, hook)(*arguments)
            if not is_built_in(callback) and overrides(callback, hook):
                self._after_hook(self._names.get(id(callback), type(callback).__name__), hook)
        except BaseException as caught:
            if self._halt.is_abandoned:
                raise
            self.defer(caught)
        if (id(callback), hook) not in self._common and is_distributed():
            return
        error = self._unshared
        self._unshared = None
        if self._share(error, _PATIENCE_IN_A_HOOK):
            self._failed.add(id(callback))  # Its state may differ between the ranks now, and so its collectives.
        if not self.can_save:
            raise self.failure or error or RunError("Another learner has failed.")
        if self.failure and hook in _BEFORE_THE_UPDATE:
            raise self.failure

    def defer(self, error: BaseException) -> None:
        """Keeps an error until the ranks next compare notes."""
        self._unshared = self._unshared or error

    def raise_failure(self) -> None:
        if failure := self.failure or self._unshared:
            raise failure

    def report(self, error: BaseException) -> None:
        """Shares an error from outside the hooks. The state can be saved only if the other ranks have failed too."""
        if self.failure is None and self.can_save and not self._halt.is_abandoned:
            self._share(error, _PATIENCE_ELSEWHERE)

    def _share(self, error: BaseException | None, patience: timedelta) -> bool:
        """Compares notes with the other ranks, and returns whether any of them has an error now."""
        if error:
            log.debug("A failure on this rank:", exc_info=error)
        timeout = patience if error or self.failure else _AS_LONG_AS_ANY_HOOK
        try:
            if not self._has_any_failed(error is not None, timeout):
                return False
        except RuntimeError:  # Another rank has not come in time, or is gone.
            self.can_save = False
            if error is None and self.failure is None:
                raise
            return True
        notes = all_gather_object((for_other_ranks(error) if error else None, self._position()), self._group)
        first = next(failure for failure, _ in notes if failure)
        self.can_save &= all(position == self._position() for _, position in notes)
        self.failure = self.failure or error or first
        self._halt.cause = self._halt.cause or first
        self._halt.agreed = True
        return True

    def _has_any_failed(self, has_failed: bool, patience: timedelta) -> bool:
        if self._group is None:
            return has_failed
        failures = torch.tensor([int(has_failed)])
        # The limit must end the collective itself. One that is only given up on keeps the process from exiting.
        options = dist.AllreduceOptions()
        options.timeout = patience
        self._group.allreduce([failures], options).wait()
        return bool(failures)


class _GuardedCallback:
    """Stands in for a callback in the Trainer's loops."""

    def __init__(self, callback: Callback, guard: HookGuard) -> None:
        self._callback = callback
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        # A background save ends in a thread, from which the ranks cannot meet.
        if name in _HOOKS and threading.current_thread() is threading.main_thread():
            return functools.partial(self._guard.run, self._callback, name)
        return getattr(self._callback, name)


def is_built_in(callback: Callback) -> bool:
    return type(callback).__module__.startswith("open_rl.callbacks.")


def overrides(callback: Callback, hook: str) -> bool:
    """Whether the callback has such a hook, beyond the empty one of `Callback` or `RunCallback`."""
    method = getattr(callback, hook, None)
    owner = getattr(method, "__module__", None)
    return method is not None and owner not in (Callback.__module__, "open_rl.callbacks.base")
