"""Copies and checks of a callback's state, at a cost that does not grow with the tensors that it holds."""

import copy
import io
import pickle
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
_LARGE = 2**20


class _PicklerOfAllButTensors(pickle.Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        return "tensor" if isinstance(obj, Tensor) else None


def checked_for_pickling(state: T) -> T:
    """Returns `state`, or raises what saving it would."""
    _PicklerOfAllButTensors(io.BytesIO()).dump(state)
    return state


def copy_without_large_tensors(state: T) -> T:
    """Returns a deep copy that shares large tensors, and those that autograd has made, which cannot be copied."""
    tensors = [each for each in tree_leaves(state) if isinstance(each, Tensor)]
    return copy.deepcopy(state, memo={id(each): each for each in tensors if each.numel() > _LARGE or not each.is_leaf})
