"""Runs inside vLLM's engine core: lets running requests keep their past when the weights change.

To clear its prefix cache, stock vLLM has every running request compute all its tokens again. Here the cache's keys get
a new salt instead, so that no request that begins later finds a block of the old weights.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus


class SaltingScheduler(Scheduler):
    """vLLM's scheduler, with a new salt in place of each reset of the prefix cache."""

    _resets = 0

    def add_request(self, request: Request) -> None:
        self._salt(request)
        super().add_request(request)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        if not (reset_running_requests and self.running):
            return super().reset_prefix_cache(reset_running_requests, reset_connector)
        self._resets += 1
        for request in self.requests.values():
            if request.status != RequestStatus.RUNNING:
                self._salt(request)
        return True

    def _preempt_request(self, request: Request, *arguments: Any, **options: Any) -> None:
        super()._preempt_request(request, *arguments, **options)
        self._salt(request)

    def _salt(self, request: Request) -> None:
        request.cache_salt = f"weights {self._resets}"
        request.block_hashes.clear()
        request.update_block_hashes()


class AsyncSaltingScheduler(SaltingScheduler, AsyncScheduler):
    pass


def build_scheduler(vllm_config: Any, **parts: Any) -> Scheduler:
    """vLLM decides by the device whether it schedules asynchronously."""
    kind = AsyncSaltingScheduler if vllm_config.scheduler_config.async_scheduling else SaltingScheduler
    return kind(vllm_config=vllm_config, **parts)
