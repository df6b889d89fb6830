"""Decodes a list of requests on one rank. Finished samples leave the batch, and waiting ones join it.

No tokens are drafted from a group's other samples. They differ too much, and checking drafts would double the rows.
"""

import contextlib
import dataclasses
import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from open_rl.devices.device import borrowing_free_memory
from open_rl.devices.out_of_memory import needing_memory
from open_rl.engines.embedded.checked_step import CheckedStep
from open_rl.engines.embedded.kv_cache import KVCache
from open_rl.engines.embedded.layouts import PrefillLayout
from open_rl.engines.embedded.next_token import read_choices
from open_rl.engines.embedded.recurrent_cache import recurrent_bytes_per_sample
from open_rl.engines.embedded.samples import DecodeRequest, RunningSample
from open_rl.engines.embedded.sampling_copy import sampling_copy
from open_rl.engines.embedded.steps import PlainStep, recording_routing
from open_rl.engines.embedded.turn_cache import TurnCache
from open_rl.engines.interface import make_completion
from open_rl.errors import RunError
from open_rl.model.families import kv_bytes_per_token
from open_rl.model.interface import PictureInputs, TreeModel
from open_rl.model.lora import Adapter
from open_rl.model.tree import PrefixTree, build_tree
from open_rl.model.tree_pictures import TreePictures
from open_rl.types import Alternatives, Sampling, as_tokens

log = logging.getLogger(__name__)

_FEW_RUNNING = 8
_MAX_RUNNING = 256  # Bounds the logits, which the KV budget does not count.
_LOGIT_COPIES = 8  # Drawing from a nucleus holds about this many tensors of their size.
_TURN_CACHE_SHARE = 0.5  # Of the cache, for what episodes keep between their turns.
_CACHE_SHARE = 0.8  # Of the free memory. The rest is for attention's temporaries.


class Decoder:
    """Samples from a copy of the trainer's own model, made anew for each call, so it always has the current weights.

    The turns of episodes share one copy, as they share their cache.
    """

    def __init__(
        self,
        model: TreeModel,
        tokenizer: PreTrainedTokenizerBase,
        cache_tokens: int | None,
        should_stop: Callable[[], bool] = lambda: False,
        cuda_graphs: bool = True,
        adapter: Adapter | None = None,
        cancelled: Callable[[], Collection[int]] = frozenset,
        dtype: torch.dtype | None = None,
    ) -> None:
        """With `cache_tokens` None, each call sizes the cache from the memory that the GPU has free then.

        `cancelled` gives the tickets of requests that are to be left without a result. It is asked after each token.
        `dtype` is that of sampling, and by default the model's own.
        """
        self.model = model
        self.dtype = dtype or model.compute_dtype
        self.adapter = adapter
        self.tokenizer = tokenizer
        self.cache_tokens = cache_tokens
        self.should_stop = should_stop
        self._cancelled = cancelled
        self._state_bytes = recurrent_bytes_per_sample(model.hf_config)
        self._step = CheckedStep(cuda_graphs and model.device.type != "cpu", model.is_compiled)
        self._has_warned = False
        self._turn_cache: TurnCache | None = None
        self._expects_turns = False
        self._copy: TreeModel | None = None

    def keep_only(self, episodes: Collection[Hashable]) -> None:
        """Forgets the earlier turns of all other episodes. Every rank must be given the same."""
        self._expects_turns = bool(episodes)
        if not episodes:
            self._turn_cache = self._copy = None
        elif self._turn_cache:
            self._turn_cache.keep_only(episodes)

    @torch.no_grad()
    @needing_memory("sampling", "Lower kv_cache_gib, or set it if it is unset.")
    def submit(self, requests: list[DecodeRequest], sampling: Sampling) -> None:
        """Sets each request's result as it finishes, until `should_stop` says so. Every rank must call this."""
        model = self._copy or sampling_copy(self.model, self.adapter, self.dtype)
        self._copy = model if self._expects_turns else None
        # Inference mode saves a CPU some microseconds for each operation, which a graph has no need of.
        with self._cache_budget() as cache_tokens, torch.inference_mode(model.device.type == "cpu"), torch.no_grad():
            try:
                if requests:
                    self._sample(model, requests, sampling, cache_tokens)
            finally:
                self._step.end_round()

    @contextlib.contextmanager
    def _cache_budget(self) -> Iterator[int]:
        """Yields the tokens that the cache may hold, beside those that are kept between turns."""
        if self.cache_tokens is not None:
            yield self.cache_tokens - (self._turn_cache.capacity if self._turn_cache else 0)
            return
        model = self.model
        with borrowing_free_memory(model.device) as free:
            logits = _LOGIT_COPIES * _MAX_RUNNING * model.vocab_size * torch.float32.itemsize
            yield int(_CACHE_SHARE * max(0, free - logits)) // kv_bytes_per_token(model.hf_config, self.dtype)

    def _sample(self, model: TreeModel, requests: list[DecodeRequest], sampling: Sampling, cache_tokens: int) -> None:
        tree = build_tree([request.prompt[:-1] for request in requests])
        samples = [
            RunningSample(request, path, request.max_tokens or sampling.max_tokens, np.random.default_rng(request.seed))
            for request, path in zip(requests, tree.paths, strict=True)
        ]
        given = {key: picture for request in requests for key, picture in request.pictures.items()}
        pictures = TreePictures.of(tree, given, self.model.vision)
        if pictures:
            for sample in samples:
                sample.rotary_shift = pictures.rotary_shift(sample.path)
        cache = self._make_cache(model, tree, samples, cache_tokens)
        if model.routers and sampling.reports_routing:
            cache.routing = self._with_earlier_routing(model.routers.zeros(len(tree)), samples)
        plain = PlainStep(model, cache, sampling, has_rotary_shifts=any(sample.rotary_shift for sample in samples))
        waiting = deque(sorted(samples, key=lambda sample: sample.leaf))
        running: list[RunningSample] = []
        while (waiting or running) and not self.should_stop():
            self._admit(plain, waiting, running, pictures)
            self._decode(plain, running)
            before = len(waiting) + len(running)
            if cancelled := self._cancelled():
                waiting = deque(sample for sample in waiting if sample.request.ticket not in cancelled)
            self._retire(running, cache, sampling, cancelled)
            if len(waiting) + len(running) < before:
                cache.release([sample.leaf for sample in running], waiting[0].leaf if waiting else None)

    def _admit(
        self,
        plain: PlainStep,
        waiting: deque[RunningSample],
        running: list[RunningSample],
        pictures: TreePictures | None,
    ) -> None:
        """Moves waiting samples to `running` while the cache has room, and prefills their prompts."""
        cache = plain.cache
        while waiting and len(running) < cache.slots:
            tiles = cache.missing(waiting[0].leaf)
            if running and not cache.has_room(tiles):
                break
            for tile in tiles:
                if len(indices := cache.add(tile, self._turn_cache)):
                    inputs = pictures.inputs(indices, plain.model.device) if pictures else None
                    _prefill(plain, indices, inputs)
            sample = waiting.popleft()
            slot = len(running)
            cache.recurrent.start(slot, sample.leaf)
            if sample.copied:
                cache.copy_to_slot(slot, sample.path[-sample.copied :])
            running.append(sample)

    def _make_cache(
        self, model: TreeModel, tree: PrefixTree, samples: list[RunningSample], cache_tokens: int
    ) -> KVCache:
        requests = [sample.request for sample in samples]
        max_tokens = max(sample.max_tokens for sample in samples)
        # A recurrent state cannot be taken back to where a turn parts from the one before, so those turns start anew.
        has_turns = any(request.episode is not None for request in requests)
        if self._turn_cache is None and has_turns and not self._state_bytes:
            self._turn_cache = TurnCache(int(_TURN_CACHE_SHARE * cache_tokens))
            cache_tokens -= self._turn_cache.capacity
        state_tokens = self._state_bytes // kv_bytes_per_token(self.model.hf_config, self.dtype)
        slots, prompt_tokens = _divide_cache(cache_tokens, requests, len(tree), max_tokens + state_tokens)
        if self.cache_tokens is None and slots < min(len(requests), _FEW_RUNNING) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The GPU's free memory holds only %d samples at once, so sampling is slow. Lower response_length, "
                "add learners, or use vllm_num_engines.",
                slots,
            )
        # A GPU's kernel reads each sample's tokens wherever they are.
        spare_tokens = max(0, prompt_tokens - len(tree)) if model.device.type == "cpu" else 0
        copied = _choose_copied_tokens(samples, spare_tokens // slots)
        cache = KVCache(
            model, tree, prompt_tokens=prompt_tokens - slots * copied, slots=slots, slot_tokens=copied + max_tokens
        )
        if self._turn_cache:
            for sample in samples:
                known = _slots_from_earlier_turns(self._turn_cache, sample)
                cache.kept_slots[sample.path[: len(known)]] = known
        return cache

    def _with_earlier_routing(self, of_tree: np.ndarray, samples: list[RunningSample]) -> np.ndarray:
        """Fills in the routing of the tokens that earlier turns have left, since those are not computed again."""
        for sample in samples:
            if self._turn_cache and (known := len(_slots_from_earlier_turns(self._turn_cache, sample))):
                of_tree[sample.path[:known]] = self._turn_cache.routing_of(sample.request.episode)[:known]
        return of_tree

    def _decode(self, plain: PlainStep, running: list[RunningSample]) -> None:
        uniforms = np.array([sample.rng.random() for sample in running])
        sampling = plain.sampling
        drawn = self._step(plain, running, uniforms)
        choices = read_choices(drawn.choices, sampling)
        if drawn.routing is not None:
            for sample, routing in zip(running, drawn.routing.to("cpu", copy=True).numpy(), strict=False):
                sample.routing.append(routing)
        for sample, (token, logprob, alternatives) in zip(running, choices, strict=False):
            if not math.isfinite(logprob):
                raise RunError(
                    "The model's logits are not finite: it has diverged. Start again with a lower learning_rate."
                )
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            if sampling.has_mask or sampling.likeliest:
                sample.alternatives.append(alternatives)

    def _retire(
        self, running: list[RunningSample], cache: KVCache, sampling: Sampling, cancelled: Collection[int]
    ) -> None:
        """Hands finished samples over, and frees their slots and those of cancelled ones."""
        for slot in reversed(range(len(running))):
            sample = running[slot]
            stopped = self._has_stopped(sample.tokens, sampling)
            is_finished = stopped or len(sample.tokens) == sample.max_tokens
            if is_finished:
                routing = None
                if cache.routing is not None:
                    routing = np.concatenate([cache.routing[sample.path], sample.routing]).astype(cache.routing.dtype)
                self._save_turn(sample, slot, cache, routing)
                reason = "stop" if stopped else "length"
                completion = make_completion(sample.tokens, sample.logprobs, reason, sampling, self.tokenizer)
                alternatives = Alternatives.joined(sample.alternatives)
                completion = dataclasses.replace(completion, alternatives=alternatives, routing=routing)
                sample.request.result.set_result(completion)
            if is_finished or sample.request.ticket in cancelled:
                last = running.pop()  # It fills the gap, so that the samples stay in the first slots.
                if last is not sample:
                    cache.move(len(running), slot, last.slot_length)
                    running[slot] = last

    def _save_turn(self, sample: RunningSample, slot: int, cache: KVCache, routing: np.ndarray | None) -> None:
        """Saves a finished turn's keys and values for the next, if there is room."""
        turn_cache = self._turn_cache
        if turn_cache is None or sample.request.episode is None:
            return
        new = sample.path[cache.kept_slots[sample.path] < 0]
        if not turn_cache.has_room(len(new) + len(sample.tokens)):
            return
        if len(new):
            cache.kept_slots[new] = turn_cache.write(cache.read(cache.prompt_places(new)))
        # Its own are the prompt's last token, and each sampled one but the last, which was never read.
        own_slots = turn_cache.write(cache.read(cache.slot_start(slot) + np.arange(sample.copied, sample.slot_length)))
        tokens = np.concatenate([as_tokens(sample.request.prompt), as_tokens(sample.tokens[:-1])])
        slots = np.concatenate([cache.kept_slots[sample.path], own_slots])
        turn_cache.remember(sample.request.episode, tokens, slots, routing)

    def _has_stopped(self, tokens: list[int], sampling: Sampling) -> bool:
        if tokens[-1] in sampling.stop_ids:
            return True
        if not sampling.stop_strings:
            return False
        # A token holds at least one byte, so this tail holds any stop string that the last token completes.
        tail = self.tokenizer.decode(tokens[-max(len(stop.encode()) for stop in sampling.stop_strings) - 1 :])
        return any(stop in tail for stop in sampling.stop_strings)


def _slots_from_earlier_turns(turn_cache: TurnCache, sample: RunningSample) -> np.ndarray:
    """Returns where the turn cache has the first tokens of the sample's path."""
    return turn_cache.slots_of(sample.request.episode, as_tokens(sample.request.prompt)[:-1])


def _prefill(plain: PlainStep, indices: np.ndarray, pictures: PictureInputs | None) -> None:
    cache = plain.cache
    layout = PrefillLayout(cache, indices)
    with recording_routing(plain.model, plain.sampling, layout.tokens) as routing:
        plain.model(layout, lambda hidden, output_layer: None, pictures)
    if cache.routing is not None and routing is not None:
        cache.routing[indices] = routing.cpu().numpy()


def _divide_cache(
    cache_tokens: int, requests: list[DecodeRequest], tree_size: int, slot_tokens: int
) -> tuple[int, int]:
    """Returns how many samples run at once, and the tokens that this leaves for their prompts."""
    longest_prompt = max(len(request.prompt) for request in requests)
    average_cost = slot_tokens + tree_size / len(requests)
    slots = max(1, min(len(requests), _MAX_RUNNING, int((cache_tokens - longest_prompt) / average_cost)))
    # Where free memory is short of even one sample, it is tried all the same, and may run out of memory.
    return slots, max(longest_prompt, cache_tokens - slots * slot_tokens)


def _choose_copied_tokens(samples: list[RunningSample], room: int) -> int:
    """Has each slot start with the end of its prompt that no other sample shares. Returns the longest such copy.

    One call of attention then reads all of those, such as the episodes' earlier turns, and none for another sample.
    """
    readers = np.bincount(np.concatenate([sample.path for sample in samples]))
    unshared = [int((readers[sample.path] == 1).sum()) for sample in samples]
    # That call reads every slot as far as the longest goes.
    most = min(room, 2 * sum(unshared) // len(samples))
    for sample, tokens in zip(samples, unshared, strict=True):
        sample.copied = min(tokens, most)
    return max(sample.copied for sample in samples)
