"""Carries a value from the forward pass of a checkpointed region to its recomputation.

Non-reentrant checkpointing gives each run of a region a closure of its own as the hook that unpacks
saved tensors. That closure lives until the region's backward pass is over, and the recomputation
runs inside a call of it. So a value that is stored on it has the right lifetime, and the call stack
tells which value is meant, however many passes and threads are under way.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class _Closure(NamedTuple):
    """What a function and a running call of it have in common."""

    code: CodeType
    variables: tuple[int, ...]


_values: weakref.WeakValueDictionary[_Closure, Any] = weakref.WeakValueDictionary()
_codes: set[CodeType] = set()


def remember(unpack_hooks: Iterable[object], value: object) -> None:
    """Stores `value` for the regions that own these hooks. It must hold no autograd graph."""
    for hook in unpack_hooks:
        if isinstance(hook, FunctionType) and hook.__closure__:
            with contextlib.suppress(ValueError):  # an unset variable; torch's hooks have none
                variables = tuple(id(cell.cell_contents) for cell in hook.__closure__)
                vars(hook)[__name__] = _values[_Closure(hook.__code__, variables)] = value
                _codes.add(hook.__code__)


def recall() -> Any:
    """The value of the innermost region that this thread is recomputing, or `None`."""
    frame = inspect.currentframe() if _values else None
    while frame is not None:
        code = frame.f_code
        if code.co_freevars and code in _codes:
            variables = tuple(id(frame.f_locals.get(name)) for name in code.co_freevars)
            if (value := _values.get(_Closure(code, variables))) is not None:
                return value
        frame = frame.f_back
    return None
