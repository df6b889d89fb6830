"""Log-probs of chosen tokens, a slice of the vocabulary at a time, so that memory for logits is bounded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_rl.model.compiler import compiled, vary_length
from open_rl.model.kernels.cpu_products import add_product_, product, running_gradient
from open_rl.model.lora import LowRank

# Logits in a slice: on a CPU few enough to stay in its cache, and on a GPU enough to keep it busy.
_SLICE_LOGITS = {"cpu": 2**21, "cuda": 2**26}
# On a CPU, up to this many (256 MiB) wait for the backward pass; slices beyond that are computed again.
_KEPT_LOGITS = 2**26


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    index: Tensor,
    targets: Tensor,
    temperature: float,
    with_entropy: bool = False,
    low_rank: LowRank | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `log_softmax(hidden[index] @ weight.T / temperature)` at `targets`, and its entropy or zeros.

    Both are float32. Each row of `hidden` is projected once, however many targets name it. `low_rank` is an adapter
    of the weight.
    """
    factors = logit_factors(hidden / temperature, weight, low_rank)
    with torch.autocast(hidden.device.type, enabled=False):
        logprobs, entropy = _SlicedLogprobs.apply(*factors, index, targets, torch.is_grad_enabled(), with_entropy)
    return logprobs, entropy.index_select(0, index)


def logit_factors(
    hidden: Tensor, weight: Tensor, low_rank: LowRank | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns `hidden`, `weight`, `narrow` and `b`. The logits are `hidden @ weight.T + narrow @ b.T`.

    The last two are an adapter's, and None without one: `narrow` is `hidden` through its scaled A, and `b` is its B.
    """
    if torch.is_autocast_enabled(hidden.device.type):
        weight = weight.to(torch.get_autocast_dtype(hidden.device.type))
    hidden = hidden.to(weight.dtype)
    if low_rank is None:
        return hidden, weight, None, None
    with torch.autocast(hidden.device.type, enabled=False):
        return hidden, weight, hidden.float() @ low_rank.a.T * low_rank.scale, low_rank.b


def peak_logit_bytes(tokens: int, vocab_size: int, device_type: str) -> int:
    """Returns the size of the logits that wait for the backward pass, and of a slice that is being worked on."""
    logits = tokens * vocab_size
    return 4 * (min(logits, _KEPT_LOGITS) + min(logits, _SLICE_LOGITS[device_type]))


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(16, _SLICE_LOGITS["cpu" if hidden.is_cpu else "cuda"] // len(hidden) // 16 * 16)
    return [slice(start, min(start + size, len(weight))) for start in range(0, len(weight), size)]


def float32_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` in float32, since rounding a logit of 20 to bfloat16 moves it by up to 0.06."""
    if rows.is_cuda and rows.dtype != torch.float32:
        return torch.mm(rows, weight.T, out_dtype=torch.float32)
    return product(rows.float(), weight.float()).contiguous()  # A CPU has no kernel for `out_dtype`.


def logits_of(hidden: Tensor, weight: Tensor, narrow: Tensor | None, b: Tensor, vocab_slice: slice) -> Tensor:
    logits = float32_product(hidden, weight[vocab_slice])
    return logits if narrow is None else logits.addmm_(narrow, b[vocab_slice].T)


def _locate(vocab_slice: slice, position: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each target is in the slice, and if so where in the slice's flattened logits."""
    width = vocab_slice.stop - vocab_slice.start
    column = targets - vocab_slice.start
    return (column >= 0) & (column < width), position * width + column.clamp(0, width - 1)


class _Sums(NamedTuple):
    """What the forward pass needs of a slice, for each position."""

    lse: Tensor
    mean_logit: Tensor | None
    """Under the softmax of the slice alone."""


def _sum_up_(logits: Tensor, with_entropy: bool) -> tuple[_Sums, tuple[Tensor, Tensor]]:
    """Returns the sums, and for the backward pass `exp(logits - largest)` and `largest`. Overwrites the logits."""
    largest = logits.amax(-1)
    odds = logits.sub_(largest[:, None]).exp()
    total = odds.sum(-1)
    mean_logit = largest + logits.mul_(odds).sum(-1) / total if with_entropy else None
    return _Sums(largest + total.log(), mean_logit), (odds, largest)


def _sums_alone(logits: Tensor, with_entropy: bool) -> _Sums:
    """Returns only the sums, so that the compiled kernel reads the logits and writes nothing of their size."""
    return _sum_up_(logits.clone(), with_entropy)[0]


def _gradient_of_odds_(
    odds: Tensor, shift: Tensor, lse: Tensor, grad: Tensor, entropy: Tensor, grad_entropy: Tensor | None
) -> Tensor:
    """Returns the logits' gradient without the targets' own terms. A probability is `odds * exp(shift - lse)`."""
    to_probability = (shift - lse).exp()[:, None]
    # By the logits, a log-prob's derivative is one-hot minus p, and the entropy's is -p (log p + entropy).
    if grad_entropy is None:
        return odds.mul_(-grad[:, None] * to_probability)
    p = odds.mul_(to_probability)
    factor = grad + grad_entropy * entropy
    return torch.special.entr(p).mul_(grad_entropy[:, None]).sub_(p.mul_(factor[:, None]))


def _gradient_of_logits_(
    logits: Tensor, lse: Tensor, grad: Tensor, entropy: Tensor, grad_entropy: Tensor | None
) -> Tensor:
    return _gradient_of_odds_(logits.sub_(lse[:, None]).exp_(), lse, lse, grad, entropy, grad_entropy)


def _in_one_kernel(function: Callable, *arguments: Any) -> Any:
    """Calls the function, compiled on a GPU. There each separate operation would be another pass over the slice."""
    if not arguments[0].is_cuda:
        return function(*arguments)
    varying = [vary_length(each.detach(), *range(each.ndim)) if torch.is_tensor(each) else each for each in arguments]
    return compiled(function)(*varying)


class _SlicedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        narrow: Tensor | None,
        b: Tensor,
        position: Tensor,
        targets: Tensor,
        keep: bool,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        chosen = torch.zeros(len(targets), device=hidden.device)
        lse = torch.full((len(hidden),), -torch.inf, device=hidden.device)
        mean_logit = chosen.new_zeros(len(hidden))
        ctx.kept = {}
        ctx.set_materialize_grads(False)
        for vocab_slice in _slices(hidden, weight):
            logits = logits_of(hidden, weight, narrow, b, vocab_slice)
            is_inside, place = _locate(vocab_slice, position, targets)
            chosen = torch.where(is_inside, logits.view(-1)[place], chosen)
            if logits.is_cuda:
                own = _in_one_kernel(_sums_alone, logits, with_entropy)
            else:
                own, odds_and_shift = _sum_up_(logits, with_entropy)
                if keep and vocab_slice.stop * len(hidden) <= _KEPT_LOGITS:
                    ctx.kept[vocab_slice.start] = odds_and_shift
            if own.mean_logit is not None:
                # The sigmoid is this slice's share of the probability so far.
                mean_logit.lerp_(own.mean_logit, torch.sigmoid(own.lse - lse))
            lse = torch.logaddexp(lse, own.lse)
        entropy = lse - mean_logit if with_entropy else mean_logit
        ctx.save_for_backward(hidden, weight, narrow, b, position, targets, lse, entropy)
        return chosen - lse[position], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, narrow, b, position, targets, lse, entropy = ctx.saved_tensors
        if grad is None:  # The loss uses the entropy alone.
            grad = lse.new_zeros(len(targets))
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        running = running_gradient(weight)
        grad_weight = torch.zeros_like(weight) if running is None and ctx.needs_input_grad[1] else running
        grad_narrow, grad_b = (None, None) if narrow is None else (torch.zeros_like(narrow), torch.empty_like(b))
        grad_by_position = grad.new_zeros(len(hidden)).index_add_(0, position, grad)
        for vocab_slice in _slices(hidden, weight):
            by_position = lse, grad_by_position, entropy, grad_entropy
            if vocab_slice.start in ctx.kept:
                odds, shift = ctx.kept.pop(vocab_slice.start)
                grad_logits = _gradient_of_odds_(odds, shift, *by_position)
            else:
                logits = logits_of(hidden, weight, narrow, b, vocab_slice)
                grad_logits = _in_one_kernel(_gradient_of_logits_, logits, *by_position)
            is_inside, place = _locate(vocab_slice, position, targets)
            grad_logits.view(-1).index_add_(0, place, grad * is_inside)
            if grad_narrow is not None and grad_b is not None:
                grad_narrow.addmm_(grad_logits, b[vocab_slice])
                grad_b[vocab_slice] = grad_logits.T @ narrow
            grad_logits = grad_logits.to(weight.dtype)
            add_product_(grad_hidden, grad_logits, weight[vocab_slice].T)
            if grad_weight is not None:
                add_product_(grad_weight[vocab_slice], grad_logits.T, hidden.T)
        grad_weight = grad_weight if running is None else None
        return grad_hidden.to(hidden.dtype), grad_weight, grad_narrow, grad_b, None, None, None, None
