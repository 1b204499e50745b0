"""This module traces a user's function into data: the operations that it performs, and its numbers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ncjax.kernel.jax_internals import apply_equation, classic_scan, setting_values, trace
from ncjax.tracing.cache_keys import Opaque, cache_key
from ncjax.tracing.per_member import first_of
from ncjax.trees import STATIC, Tree, is_array, is_real
lazy from ncjax.kernel.jax_internals import Jaxpr, JaxprEqn, Literal

_SPECIALISED = ("pow", "rem", "dynamic_slice", "dynamic_update_slice", "shift_left", "shift_right_logical")
"""The compiler has much faster code for these if it knows their later operands, so those stay constants."""
_ELEMENTWISE = {
    "abs", "add", "and", "broadcast_in_dim", "clamp", "convert_element_type", "copy", "div", "eq", "exp",
    "ge", "gt", "integer_pow", "is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "not", "or",
    "pow", "rsqrt", "select_n", "sign", "sqrt", "square", "stop_gradient", "sub", "tanh",
}  # fmt: skip
_is_in_derivative = ContextVar("is_in_derivative", default=False)

type Shape = tuple[int, ...]
type Operand = tuple[str, Any]
"""An index into the `"values"` computed so far or the traced `"numbers"`; or a `"fixed"` value itself."""


class _Step(NamedTuple):
    """One equation, with where to find its operands."""

    equation: JaxprEqn
    operands: list[Operand]
    branches: list[Operations]
    """The programs of a `cond`, or the one of a `jit`, whose numbers are taken out too."""


class Operations(NamedTuple):
    """A jaxpr whose constants may have been taken out: its arguments' types, its steps and its results."""

    types: list[Any]
    steps: list[_Step]
    results: list[Operand]


def operations_of(jaxpr: Jaxpr, numbers: list[ArrayLike] | None) -> Operations:
    """Read a jaxpr. Its constants and signed literals are appended to `numbers`, or else all left fixed."""

    def constant(value: ArrayLike, aval: Any, may_vary: bool) -> Operand:
        value = value if isinstance(value, jax.Array) else np.array(value, aval.dtype)[()]
        if numbers is None or not (aval.shape or may_vary):
            return "fixed", value
        numbers.append(value)
        return "numbers", len(numbers) - 1

    def operand(atom: Any, may_vary: bool = True) -> Operand:
        if isinstance(atom, Literal):
            return constant(atom.val, atom.aval, may_vary and np.asarray(atom.val).dtype.kind in "fi")
        return known[atom]

    def step(equation: JaxprEqn) -> _Step:
        all_may_vary = equation.primitive.name not in _SPECIALISED
        operands = [operand(a, all_may_vary or i == 0) for i, a in enumerate(equation.invars)]
        return _Step(equation, operands, [operations_of(branch, numbers) for branch in _branches(equation)])

    known = {v: constant(a, v.aval, True) for v, a in zip(jaxpr.constvars, jaxpr.consts)}
    outputs = [v for equation in jaxpr.eqns for v in equation.outvars]
    known |= {v: ("values", i) for i, v in enumerate(jaxpr.invars + outputs)}
    return Operations(jaxpr.in_avals, list(map(step, jaxpr.eqns)), list(map(operand, jaxpr.outvars)))


def _branches(equation: JaxprEqn) -> Sequence[Jaxpr]:
    """Return the jaxprs inside a `cond` or a `jit`, and none for any other equation."""
    if equation.primitive.name == "cond" and equation.params.get("branches_platforms") is None:
        return equation.params["branches"]
    return [equation.params["jaxpr"]] if equation.primitive.name == "jit" else []


def _run(
    code: Operations, numbers: Sequence[ArrayLike], *args: ArrayLike, caller: JaxprEqn | None = None
) -> list[ArrayLike]:
    """Evaluate the operations. Those of a `jit` are inlined, and take the source line of that `caller`."""
    values = list(args)
    sources = {"values": values, "numbers": numbers}

    def read(operands: list[Operand]) -> list[ArrayLike]:
        return [a if kind == "fixed" else sources[kind][a] for kind, a in operands]

    for equation, operands, branches in code.steps:
        inputs, calls = read(operands), [partial(_run, branch, numbers, caller=caller) for branch in branches]
        if not calls:
            values += apply_equation(equation, *inputs, caller=caller)
        elif equation.primitive.name == "jit":
            values += calls[0](*inputs, caller=caller or equation)
        else:
            values += lax.switch(inputs[0], calls, *inputs[1:])
    return read(code.results)


def _reshaped(code: Operations, shapes: Mapping[Shape, Shape]) -> Operations:
    """Return elementwise code for arrays of other shapes. Any other code raises `KeyError`."""

    def step(equation: JaxprEqn, operands: list[Operand], branches: list[Operations]) -> _Step:
        before, after = (
            {getattr(v.aval, "shape", ()) for v in vs} - {()} for vs in (equation.invars, equation.outvars)
        )
        if (after or before) and not branches:
            if equation.primitive.name not in _ELEMENTWISE or before - after:
                raise KeyError(equation.primitive.name)
            if "shape" in equation.params:
                equation = equation.replace(
                    params=equation.params | {"shape": shapes[equation.params["shape"]]}
                )
        return _Step(equation, operands, [_reshaped(branch, shapes) for branch in branches])

    types = [aval.update(shape=shapes.get(aval.shape, aval.shape)) for aval in code.types]
    return Operations(types, [step(*each) for each in code.steps], code.results)


def _names(code: Operations) -> Hashable:
    return tuple((step.equation.primitive.name, *map(_names, step.branches)) for step in code.steps)


def has_custom_derivative(equation: JaxprEqn) -> bool:
    """Return whether an equation calls a `custom_jvp` or `custom_vjp` function."""
    return equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def derivatives(equation: JaxprEqn) -> list[Jaxpr]:
    """Trace what an equation's custom derivative computes now, as jaxprs of the equation's operands.

    The rule itself is a new function at every trace, and so tells nothing. There is one jaxpr for all the
    operands together, or if the rule refuses that, one for each operand that it accepts.
    """
    types: list[Any] = [v.aval for v in equation.invars]
    real = [k for k, t in enumerate(types) if is_real(t) and k >= equation.params.get("num_consts", 0)]

    def backward(chosen: list[int], *arrays: jax.Array) -> Tree:
        def forward(*own: jax.Array) -> list[jax.Array]:
            replaced = dict(zip(chosen, own))
            results = apply_equation(equation, *(replaced.get(k, a) for k, a in enumerate(arrays)))
            return list(filter(is_real, results))

        results, pull = jax.vjp(forward, *(arrays[k] for k in chosen))
        return results, pull(results)

    def traced(chosen: list[int]) -> list[Jaxpr]:
        try:
            return [trace(partial(backward, chosen), types)]
        except Exception:  # Then training cannot differentiate it in this way either.
            return []

    return traced(real) or [jaxpr for k in real for jaxpr in traced([k])]


def _derivative_cache_key(equation: JaxprEqn) -> Hashable:
    # A rule often calls its own function, so following the rules inside it would never end.
    if _is_in_derivative.get():
        return None
    with _is_in_derivative.set(True):
        return cache_key(derivatives(equation))


@lru_cache(64)
def _context_cache_key(context: Any) -> Hashable:
    """Return the key of the JAX settings that an equation was traced under, such as how it draws numbers."""
    return cache_key(setting_values(context))


@cache_key.register(Operations)
def _operations_cache_key(code: Operations) -> Hashable:
    def named(operands: list[Operand]) -> Hashable:
        return tuple((kind, cache_key(a) if kind == "fixed" else a) for kind, a in operands)

    def step(equation: JaxprEqn, operands: list[Operand], branches: list[Operations]) -> Hashable:
        params, derivative = sorted(equation.params.items()), None
        if has_custom_derivative(equation):
            params = [(k, v) for k, v in params if not callable(v) and not hasattr(v, "call_wrapped")]
            derivative = _derivative_cache_key(equation)
        operation = Opaque.of(equation.primitive), _context_cache_key(equation.ctx)
        return operation, named(operands), cache_key(branches or params) if params else (), derivative

    types = tuple((a.shape, cache_key(a.dtype)) for a in code.types)
    return types, tuple(step(*each) for each in code.steps), named(code.results)


with suppress(ImportError):  # If JAX moves the class, what needs it fails, but not `import ncjax`.
    cache_key.register(Jaxpr, lambda jaxpr: cache_key(operations_of(jaxpr, None)))


@dataclass(frozen=True, eq=False)
class _Trace:
    """The static part of a `TracedFunction`: its operations, and the shapes of its results."""

    code: Operations
    results: Tree

    @cached_property
    def cache_key(self) -> Hashable:
        return cache_key((self.code, jax.tree.structure(self.results)))


cache_key.register(_Trace, lambda trace: trace.cache_key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A stand-in for a function on arguments of fixed shapes. It is a pytree of the function's numbers."""

    numbers: list[ArrayLike]
    trace: _Trace = field(metadata=STATIC)

    @classmethod
    def of(cls, function: Callable[..., Tree], *args: Tree) -> TracedFunction:
        """Trace `function` on arguments with the shapes and dtypes of `args`."""
        leaves, structure = jax.tree.flatten(args)
        # JAX remembers a function's trace, so it gets a function that it has never seen.
        with classic_scan():
            jaxpr, results = jax.make_jaxpr(
                lambda *flat: function(*jax.tree.unflatten(structure, flat)), return_shape=True
            )(*leaves)
        numbers: list[ArrayLike] = []
        return cls(numbers, _Trace(operations_of(jaxpr, numbers), results))

    @property
    def results(self) -> Tree:
        """The shapes and types that a call returns."""
        return self.trace.results

    @property
    def arity(self) -> int:
        """The number of arrays among the arguments."""
        return len(self.trace.code.types)

    @property
    def operation_names(self) -> Hashable:
        """The names of its operations in their order, with those of any branches, whatever their shapes."""
        return _names(self.trace.code)

    def reads(self, arguments: range) -> bool:
        """Return whether the function uses any of the arguments' leaves that have these positions."""
        code = self.trace.code
        operands = [*(each for step in code.steps for each in step.operands), *code.results]
        return any(kind == "values" and position in arguments for kind, position in operands)

    def reshaped(self, shapes: Mapping[Shape, Shape]) -> TracedFunction:
        """Return the function for other shapes, given as old to new. Raise `KeyError` unless elementwise."""
        shapes = {(): (), **shapes}
        if any(np.ndim(a) for a in first_of(self.numbers)):
            raise KeyError("an array of its own")
        results = jax.tree.map(lambda a: jax.ShapeDtypeStruct(shapes[a.shape], a.dtype), self.results)
        return TracedFunction(self.numbers, _Trace(_reshaped(self.trace.code, shapes), results))

    def __call__(self, *args: Tree) -> Tree:
        typed = zip(jax.tree.leaves(args), self.trace.code.types, strict=True)
        inputs = [a if is_array(a) and a.dtype == t.dtype else jnp.asarray(a, t.dtype) for a, t in typed]
        outputs = _run(self.trace.code, self.numbers, *inputs)
        return jax.tree.unflatten(jax.tree.structure(self.results), outputs)
