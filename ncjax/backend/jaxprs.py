"""Questions about traced programs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

T = TypeVar("T")

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def is_tracing() -> bool:
    """Whether a transformation is under way. Arguments cannot tell: a closure may hide the tracer."""
    current = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != core.get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def evaluate(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Run `jaxpr`. `inputs` start with its constants: whatever the traced function closed over."""
    constants = len(jaxpr.constvars)
    return jax.core.eval_jaxpr(jaxpr, inputs[:constants], *inputs[constants:])


def interpret(
    jaxpr: core.Jaxpr,
    inputs: Sequence[T],
    apply: Callable[[core.JaxprEqn, list[T]], list[T]],
    constant: Callable[[Any], T],
) -> list[T]:
    """`evaluate` on values of the caller's own kind, which `apply` takes through one operation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Any) -> T:
        return constant(variable.val) if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if called := _CALLS.get(equation.primitive.name):
            inner = equation.params[called]
            results = interpret(inner.jaxpr, [*map(constant, inner.consts), *operands], apply, constant)
        else:
            results = apply(equation, operands)
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars))


def bind(equation: core.JaxprEqn, *arrays: Any) -> list[jax.Array]:
    """The equation's operation, on other operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def types(equation: core.JaxprEqn) -> list[Any]:
    """Those of the operands, and then of the results."""
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation, those of nested programs included."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in core.jaxprs_in_params(equation.params):
            yield from equations(nested)


def reads_argument(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether the values in `argument`, and not just their shapes, can reach the function's result."""
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    needed = {id(variable) for variable in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in needed for variable in equation.outvars):
            needed.update(id(variable) for variable in equation.invars)
    return any(id(variable) in needed for variable in jaxpr.invars)
