"""Decodes a list of requests on one rank. Finished samples leave the batch, and waiting ones join it."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from open_rl.devices.device import borrowing_free_memory
from open_rl.devices.out_of_memory import needing_memory
from open_rl.engines.embedded.kv_cache import DecodeLayout, PromptCache, SampleCache, kv_bytes_per_token
from open_rl.engines.embedded.next_token import draw_tokens
from open_rl.engines.embedded.turn_cache import TurnCache
from open_rl.engines.embedded.unsharding import unsharded
from open_rl.engines.interface import make_completion
from open_rl.model.transformer import TreeTransformer
from open_rl.model.tree import build_tree
from open_rl.types import Completion, Sampling, Tokens, as_tokens

log = logging.getLogger(__name__)

_TILE_TOKENS = 512
_FEW_RUNNING = 8
_MAX_RUNNING = 256  # Bounds the logits, which the KV budget does not count.
_LOGIT_COPIES = 8  # Drawing from a nucleus holds about this many tensors of their size.
_KEPT_SHARE = 0.5  # Of the cache, for what episodes keep between their turns.
_CACHE_SHARE = 0.8  # Of the free memory. The rest is for attention's temporaries.


@dataclass
class Request:
    """One sample to decode."""

    prompt: Tokens
    seed: int
    max_tokens: int | None = None
    """In place of the sampling's."""
    episode: Hashable | None = None
    """Under which name its keys and values are kept for a later turn."""
    result: Future[Completion] = field(default_factory=Future)

    def without_result(self) -> tuple:
        """Returns the arguments with which another rank makes its copy."""
        return self.prompt, self.seed, self.max_tokens, self.episode


@dataclass
class _Sample:
    """A request while it is being decoded."""

    request: Request
    path: np.ndarray
    """The tree's indices of the prompt but for its last token, which is the first to be decoded from."""
    max_tokens: int
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def leaf(self) -> int:
        return int(self.path[-1]) if len(self.path) else -1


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
        self._kept: TurnCache | None = None

    def keep_only(self, episodes: Collection[Hashable]) -> None:
        """Forgets the earlier turns of all other episodes."""
        if not episodes:
            self._kept = None
        elif self._kept:
            self._kept.keep_only(episodes)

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
        """Yields the tokens that the cache may hold, beside those that are kept between turns."""
        if self.cache_tokens is not None:
            yield self.cache_tokens - (self._kept.capacity if self._kept else 0)
            return
        with borrowing_free_memory(model.device) as free:
            dtype = model.compute_dtype
            casts = sum(weight.numel() * dtype.itemsize for weight in model.parameters() if weight.dtype != dtype)
            logits = _LOGIT_COPIES * _MAX_RUNNING * model.vocab_size * torch.float32.itemsize
            yield int(_CACHE_SHARE * max(0, free - casts - logits)) // kv_bytes_per_token(model.hf_config, dtype)

    def _sample(self, model: TreeTransformer, requests: list[Request], sampling: Sampling, cache_tokens: int) -> None:
        tree = build_tree([request.prompt[:-1] for request in requests])
        samples = [
            _Sample(request, path, request.max_tokens or sampling.max_tokens, np.random.default_rng(request.seed))
            for request, path in zip(requests, tree.paths, strict=True)
        ]
        waiting = deque(sorted(samples, key=lambda sample: sample.leaf))
        max_tokens = max(sample.max_tokens for sample in samples)
        if self._kept is None and any(request.episode is not None for request in requests):
            self._kept = TurnCache(int(_KEPT_SHARE * cache_tokens))
            cache_tokens -= self._kept.capacity
        slots, prompt_budget = _divide_cache(cache_tokens, requests, len(tree), max_tokens)
        if self.cache_tokens is None and slots < min(len(requests), _FEW_RUNNING) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The GPU's free memory holds only %d samples at once, so sampling is slow. Lower response_length, "
                "add learners, or use vllm_num_engines.",
                slots,
            )
        prompts = PromptCache(tree, max(1, min(_TILE_TOKENS, prompt_budget // 2)), model.device)
        own_tokens = SampleCache(model.n_layers, slots, max_tokens)
        if self._kept:
            for sample in samples:
                known = self._kept.slots_of(sample.request.episode, as_tokens(sample.request.prompt)[:-1])
                prompts.kept_slots[sample.path[: len(known)]] = known
        running: list[_Sample] = []
        # One autocast block for the whole call casts each weight once.
        with model.autocast():
            while (waiting or running) and not self.should_stop():
                while waiting and len(running) < slots:
                    tiles = prompts.missing(waiting[0].leaf)
                    if running and tiles and prompts.size + tiles[-1].stop - tiles[0].start > prompt_budget:
                        break
                    for tile in tiles:
                        if layout := prompts.add(tile, self._kept):
                            model(layout, lambda hidden, output_layer: None)
                    running.append(waiting.popleft())
                self._decode(model, running, prompts, own_tokens, sampling)
                if self._retire(running, prompts, own_tokens, sampling):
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

    def _retire(
        self, running: list[_Sample], prompts: PromptCache, own_tokens: SampleCache, sampling: Sampling
    ) -> bool:
        """Hands finished samples over, and returns whether there were any."""
        before = len(running)
        for slot in reversed(range(before)):
            sample = running[slot]
            stopped = self._has_stopped(sample.tokens, sampling)
            if stopped or len(sample.tokens) == sample.max_tokens:
                self._keep(sample, slot, prompts, own_tokens)
                reason = "stop" if stopped else "length"
                completion = make_completion(sample.tokens, sample.logprobs, reason, sampling, self.tokenizer)
                sample.request.result.set_result(completion)
                last = running.pop()
                if last is not sample:
                    own_tokens.move(len(running), slot, len(last.tokens))
                    running[slot] = last
        return len(running) < before

    def _keep(self, sample: _Sample, slot: int, prompts: PromptCache, own_tokens: SampleCache) -> None:
        """Saves a finished turn's keys and values for the next, if there is room."""
        kept = self._kept
        if kept is None or sample.request.episode is None:
            return
        new = sample.path[prompts.kept_slots[sample.path] < 0]
        if not kept.has_room(len(new) + len(sample.tokens)):
            return
        if len(new):
            prompts.kept_slots[new] = kept.write(prompts.states_of(new))
        # Its slot holds the prompt's last token, and each sampled one but the last, which was never read.
        own_slots = kept.write(own_tokens.states_of(slot, len(sample.tokens)))
        tokens = np.concatenate([as_tokens(sample.request.prompt), as_tokens(sample.tokens[:-1])])
        kept.remember(sample.request.episode, tokens, np.concatenate([prompts.kept_slots[sample.path], own_slots]))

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
