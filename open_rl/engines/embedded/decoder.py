"""Decodes a list of requests on one rank. Finished samples leave the batch, and waiting ones join it."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from open_rl.devices.device import borrowing_free_memory
from open_rl.devices.out_of_memory import needing_memory
from open_rl.engines.embedded.kv_cache import DecodeLayout, PromptCache, SampleCache, kv_bytes_per_token
from open_rl.engines.embedded.next_token import draw_tokens
from open_rl.engines.embedded.unsharding import unsharded
from open_rl.engines.interface import make_completion
from open_rl.model.transformer import TreeTransformer
from open_rl.model.tree import build_tree
from open_rl.types import Completion, Sampling, Tokens

log = logging.getLogger(__name__)

_TILE_TOKENS = 512
_FEW_RUNNING = 8
_MAX_RUNNING = 256  # Bounds the logits, which the KV budget does not count.
_LOGIT_COPIES = 8  # Drawing from a nucleus holds about this many tensors of their size.
_CACHE_SHARE = 0.8  # Of the free memory. The rest is for attention's temporaries.


@dataclass
class Request:
    """One sample to decode."""

    prompt: Tokens
    seed: int
    result: Future[Completion] = field(default_factory=Future)


@dataclass
class _Sample:
    """A request while it is being decoded."""

    request: Request
    leaf: int
    """The tree's index of the prompt's last token but one, or -1. The last one is the first to be decoded from."""
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Decoder:
    """Samples with the trainer's own model, so it always has the current weights."""

    def __init__(
        self,
        model: TreeTransformer,
        tokenizer: PreTrainedTokenizerBase,
        cache_tokens: int | None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """With `cache_tokens` None, each call sizes the cache from the memory that the GPU has free then."""
        self.model = model
        self.tokenizer = tokenizer
        self.cache_tokens = cache_tokens
        self.should_stop = should_stop
        self._has_warned = False

    @torch.no_grad()
    @needing_memory("sampling", "Lower kv_cache_gib, or set it if it is unset.")
    def submit(self, requests: list[Request], sampling: Sampling) -> None:
        """Sets each request's result as it finishes, until `should_stop` says so. Every rank must call this."""
        with unsharded(self.model) as model, self._cache_budget(model) as cache_tokens:
            if requests:
                # Autocast keeps its cast weights only outside inference mode.
                with torch.inference_mode(model.compute_dtype == torch.float32), torch.no_grad():
                    self._sample(model, requests, sampling, cache_tokens)

    @contextlib.contextmanager
    def _cache_budget(self, model: TreeTransformer) -> Iterator[int]:
        """Yields the tokens that the cache may hold."""
        if self.cache_tokens is not None:
            yield self.cache_tokens
            return
        with borrowing_free_memory(model.device) as free:
            dtype = model.compute_dtype
            casts = sum(weight.numel() * dtype.itemsize for weight in model.parameters() if weight.dtype != dtype)
            logits = _LOGIT_COPIES * _MAX_RUNNING * model.vocab_size * torch.float32.itemsize
            yield int(_CACHE_SHARE * max(0, free - casts - logits)) // kv_bytes_per_token(model.hf_config, dtype)

    def _sample(self, model: TreeTransformer, requests: list[Request], sampling: Sampling, cache_tokens: int) -> None:
        tree = build_tree([request.prompt[:-1] for request in requests])
        samples = [
            _Sample(request, int(path[-1]) if len(path) else -1, np.random.default_rng(request.seed))
            for request, path in zip(requests, tree.paths, strict=True)
        ]
        waiting = deque(sorted(samples, key=lambda sample: sample.leaf))
        slots, prompt_budget = _divide_cache(cache_tokens, requests, len(tree), sampling.max_tokens)
        if self.cache_tokens is None and slots < min(len(requests), _FEW_RUNNING) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The GPU's free memory holds only %d samples at once, so sampling is slow. Lower response_length, "
                "add learners, or use vllm_num_engines.",
                slots,
            )
        prompts = PromptCache(tree, max(1, min(_TILE_TOKENS, prompt_budget // 2)), model.device)
        own_tokens = SampleCache(model.n_layers, slots, sampling.max_tokens)
        running: list[_Sample] = []
        # One autocast block for the whole call casts each weight once.
        with model.autocast():
            while (waiting or running) and not self.should_stop():
                while waiting and len(running) < slots:
                    tiles = prompts.missing(waiting[0].leaf)
                    if running and tiles and prompts.size + tiles[-1].stop - tiles[0].start > prompt_budget:
                        break
                    for tile in tiles:
                        model(prompts.add(tile), lambda hidden, output_layer: None)
                    running.append(waiting.popleft())
                self._decode(model, running, prompts, own_tokens, sampling)
                if self._retire(running, own_tokens, sampling):
                    prompts.release([sample.leaf for sample in running], waiting[0].leaf if waiting else None)

    def _decode(
        self,
        model: TreeTransformer,
        running: list[_Sample],
        prompts: PromptCache,
        own_tokens: SampleCache,
        sampling: Sampling,
    ) -> None:
        layout = DecodeLayout(
            prompts,
            own_tokens,
            tokens=[int((sample.tokens or sample.request.prompt)[-1]) for sample in running],
            positions=[len(sample.request.prompt) + len(sample.tokens) - 1 for sample in running],
            leaves=[sample.leaf for sample in running],
            lengths=[len(sample.tokens) for sample in running],
        )
        logits = model(layout, lambda hidden, output_layer: output_layer(hidden))[: len(running)]
        uniforms = torch.tensor([sample.rng.random() for sample in running], device=logits.device)
        tokens, logprobs = draw_tokens(logits, uniforms, sampling.temperature, sampling.top_p, sampling.top_k)
        for sample, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
            sample.tokens.append(token)
            sample.logprobs.append(logprob)

    def _retire(self, running: list[_Sample], own_tokens: SampleCache, sampling: Sampling) -> bool:
        """Hands finished samples over, and returns whether there were any."""
        before = len(running)
        for slot in reversed(range(before)):
            sample = running[slot]
            stopped = self._has_stopped(sample.tokens, sampling)
            if stopped or len(sample.tokens) == sampling.max_tokens:
                reason = "stop" if stopped else "length"
                completion = make_completion(sample.tokens, sample.logprobs, reason, sampling, self.tokenizer)
                sample.request.result.set_result(completion)
                last = running.pop()
                if last is not sample:
                    own_tokens.move(len(running), slot, len(last.tokens))
                    running[slot] = last
        return len(running) < before

    def _has_stopped(self, tokens: list[int], sampling: Sampling) -> bool:
        if tokens[-1] in sampling.stop_ids:
            return True
        if not sampling.stop_strings:
            return False
        # A token holds at least one byte, so this tail holds any stop string that the last token completes.
        tail = self.tokenizer.decode(tokens[-max(len(stop.encode()) for stop in sampling.stop_strings) - 1 :])
        return any(stop in tail for stop in sampling.stop_strings)


def _divide_cache(cache_tokens: int, requests: list[Request], tree_size: int, max_tokens: int) -> tuple[int, int]:
    """Returns how many samples run at once, and the tokens that this leaves for their prompts."""
    longest_prompt = max(len(request.prompt) for request in requests)
    average_cost = max_tokens + tree_size / len(requests)
    slots = max(1, min(len(requests), _MAX_RUNNING, int((cache_tokens - longest_prompt) / average_cost)))
    # Where free memory is short of even one sample, it is tried all the same, and may run out of memory.
    return slots, max(longest_prompt, cache_tokens - slots * max_tokens)
