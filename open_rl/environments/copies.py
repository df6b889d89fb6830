"""Copies an environment at the end of its episode, for the reward functions that take `environments`.

In TRL they get the live object. Here they run in another process, to which a connection or a thread cannot go.
"""

import contextlib
import functools
import inspect
from typing import Any

from open_rl.processes.packing import pack
from open_rl.processes.suspects import Suspect, suspect_of


def packed_copy(environment: Any) -> bytes:
    """Pickles the environment, without any attributes that cannot be pickled.

    Its properties may need those attributes, so they are then read here, and the copy holds their values.
    """
    kind = type(environment)
    if not hasattr(kind, "__del__"):
        with contextlib.suppress(Exception):
            return pack(environment, [kind])
    overrides = _read_properties(environment)
    if hasattr(kind, "__del__"):
        overrides["__del__"] = _do_nothing  # The end of a copy must not stop what the original has started.
    copys_kind: Any = type(kind.__name__, (kind,), overrides) if overrides else kind
    copy = object.__new__(copys_kind)
    vars(copy).update({name: value for name, value in vars(environment).items() if _can_be_sent(value, kind)})
    return pack(copy, [kind])


def _read_properties(environment: Any) -> dict[str, Any]:
    """Returns the public properties, as ones that always give what they have given now."""
    kind = type(environment)
    read = {}
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") or not isinstance(member, property | functools.cached_property):
            continue
        try:
            value = getattr(environment, name)
        except Exception as error:
            if suspect_of(error) is not Suspect.MODEL:
                raise
            # It matters only if a reward function reads this property.
            read[name] = property(functools.partial(_raise, f"{name} raised {type(error).__name__}: {error}"))
        else:
            if _can_be_sent(value, kind):
                read[name] = property(functools.partial(_give, value))
    return read


def _can_be_sent(value: Any, kind: type) -> bool:
    try:
        pack(value, [kind])
    except Exception:
        return False
    return True


def _give(value: Any, environment: Any) -> Any:
    return value


def _raise(message: str, environment: Any) -> None:
    raise RuntimeError(message)


def _do_nothing(environment: Any) -> None:
    pass
