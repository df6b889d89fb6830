"""One version of a LoRA adapter, as vLLM's servers hold it beside the frozen base model.

Each version has a name of its own. vLLM's prefix cache goes by that name, so no request finds another version's keys,
and those that are running finish with the version that they began with.
"""

import contextlib
import dataclasses
import shutil
from pathlib import Path

import torch

from open_rl.engines.vllm.checksums import adapter_mismatches, checksum
from open_rl.engines.vllm.server import Server, ServerRefusal, broken_sync
from open_rl.engines.vllm.wire import Context, ServerLost
from open_rl.errors import RunError
from open_rl.files import replacing_folder, write_failure
from open_rl.model.adapter_files import BaseName, write_adapter
from open_rl.model.lora import Adapter
from open_rl.types import Completion, Sampling


class ServedAdapter:
    """A snapshot of an adapter, in a folder that each server loads it from. The coroutines run on the pool's loop."""

    def __init__(
        self, adapter: Adapter, folder: Path, dtypes: set[str], step: int | None, text_prefix: str | None = None
    ) -> None:
        """The folder's name must never have been used on these servers."""
        self.folder = folder
        self.step = step
        self.requests = 0
        adapter = _with_scale_in_b(adapter)
        self._checksums = {
            dtype: {name: checksum(value.to(getattr(torch, dtype))) for name, value in adapter.parameters.items()}
            for dtype in dtypes
        }
        try:
            with replacing_folder(folder) as partial:
                write_adapter(adapter, BaseName("served", text_prefix=text_prefix), partial)
        except OSError as error:
            raise write_failure(folder, error) from error

    def _name_on(self, server: Server) -> str:
        """A server that was given up on may still know the name, but has lost the adapter with its new weights."""
        return f"{self.folder.name}.{server.restarts}"

    async def load_on(self, server: Server) -> None:
        """Has the server load it, unless it has already. Raises `RunError` if the server then holds something else."""
        async with server.loading_adapter:
            name = self._name_on(server)
            if name in server.adapters:
                return
            try:
                await server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self.folder)})
            except ServerRefusal as refusal:
                raise RunError(
                    f"The adapter was refused: {refusal}. A server of your own needs "
                    f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and must see {self.folder.parent}."
                ) from None
            if server.has_extension:
                proof = await server.call("/collective_rpc", {"method": "open_rl_adapter_checksums"})
                if wrong := adapter_mismatches(self._checksums[server.dtype], proof["results"]):
                    problem = f"the checksums of {len(wrong)} matrices differ from the adapter's, such as {wrong[0]}"
                    await _unload(server, name)
                    raise broken_sync(server, problem)
            server.adapters.add(name)

    async def generate(
        self, server: Server, tokens: Context, sampling: Sampling, seed: int, is_urgent: bool
    ) -> Completion:
        self.requests += 1
        try:
            await self.load_on(server)
            completion = await server.generate(tokens, sampling, seed, is_urgent, self._name_on(server))
        finally:
            self.requests -= 1
        return dataclasses.replace(completion, policy_step=self.step)

    async def remove(self, servers: list[Server]) -> None:
        """Unloads it and deletes its folder. No request may still use it, since vLLM may read the folder again."""
        for server in servers:
            if (name := self._name_on(server)) in server.adapters:
                server.adapters.remove(name)
                await _unload(server, name)
        shutil.rmtree(self.folder)


async def _unload(server: Server, name: str) -> None:
    with contextlib.suppress(ServerLost, ServerRefusal):  # All that is left behind is an unused name.
        await server.call("/v1/unload_lora_adapter", {"lora_name": name}, seconds=5)


def _with_scale_in_b(adapter: Adapter) -> Adapter:
    """Returns the same adapter with a scale of 1. vLLM scales B after rounding it, which would spoil its checksum."""
    spec = adapter.spec
    tensors = {
        name: value.detach().cpu() * (spec.alpha / spec.rank if ".lora_B." in name else 1)
        for name, value in adapter.parameters.items()
    }
    return Adapter(dataclasses.replace(spec, alpha=spec.rank), tensors)
