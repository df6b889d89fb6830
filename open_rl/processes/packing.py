"""Pickles users' functions and classes for another process."""

import contextlib
import inspect
from collections.abc import Iterable
from importlib.machinery import PathFinder
from typing import Any

import cloudpickle


def pack(content: Any, code: Iterable[Any]) -> bytes:
    """Pickles `content`, in which `code` lists the user's functions and classes.

    Each of those is pickled by value if a new process could not import its module, such as a notebook's.
    """
    modules = {inspect.getmodule(getattr(each, "func", each)) for each in code}
    handled = ("__main__", "builtins", *cloudpickle.list_registry_pickle_by_value())
    with contextlib.ExitStack() as stack:
        for module in filter(None, modules):
            if module.__name__ not in handled and not PathFinder.find_spec(module.__name__.split(".")[0]):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(content)
