"""Compiled programs, kept for reuse and callable from any thread."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax

from ncjax.backend import xla
from ncjax.runtime.frozen import Frozen

_KEPT = 64
"""A loop that computes something new in every sweep must not keep all of its programs alive."""

_programs: OrderedDict[Any, "Program"] = OrderedDict()
_lock = threading.Lock()


class Program:
    """A function traced on the caller's thread, under the caller's settings, and compiled when first run."""

    def __init__(self, function: Callable[..., Any], args: Any, device: Any, tuned: bool) -> None:
        sharding = jax.sharding.make_single_device_sharding(device)
        self._lowered = jax.jit(function, in_shardings=sharding, out_shardings=sharding).lower(*args)
        self._options = xla.cpu_options() if tuned else None
        self._x64 = bool(jax.config.read("jax_enable_x64"))
        self._compiling = threading.Lock()
        self._compiled: Any = None
        self.results = self._lowered.out_info
        """The shapes and types that a call returns."""
        self.pace = 0.0
        """Steps per second, as its caller last measured them."""

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compile(self) -> None:
        with self._compiling:
            if self._compiled is None:
                self._compiled = self._lowered.compile(self._options)
                del self._lowered

    def __call__(self, *args: Any) -> Any:
        self.compile()
        with jax.enable_x64(self._x64):  # A worker thread does not inherit it.
            return self._compiled(*args)


@jax.tree_util.register_static
class _Context:
    """Stands for JAX's settings: `_context` is traced again, and makes another, exactly when they change."""


def _context() -> _Context:
    return _Context()


def program(function: Callable[..., Any], frozen: Frozen, args: Any, device: Any, tuned: bool) -> Program:
    """`function(frozen.thaw(args[0]), *args[1:])`, traced only if no recent call had the same form and types.

    `frozen` reaches JAX in a closure, so that nothing keeps it, or a user's function in it, alive.
    """
    leaves, structure = jax.tree.flatten(args)
    types = tuple((a.shape, a.dtype) if hasattr(a, "shape") else type(a) for a in leaves)
    identity = (function, frozen.identity, structure, types, device, tuned, jax.eval_shape(_context))

    def thawed(numbers: list[Any], *rest: Any) -> Any:
        return function(frozen.thaw(numbers), *rest)

    with _lock:
        found = _programs.pop(identity, None)
    found = found or Program(thawed, args, device, tuned)
    with _lock:
        _programs[identity] = found
        while len(_programs) > _KEPT:
            _programs.popitem(last=False)
    return found
