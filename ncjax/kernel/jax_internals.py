"""Everything that ncjax takes from JAX beyond its stable interface.

If a new release of JAX breaks ncjax, look here first. The imports are lazy, so a name that JAX has dropped
fails where it is first used and not in `import ncjax`. For the kernel, that is in its self-test, after which
XLA does the work.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
lazy from jax._src import config
lazy from jax._src.random import core as random_core
lazy from jax.core import ShapedArray, Trace, eval_context, eval_jaxpr
lazy from jax.experimental.buffer_callback import buffer_callback
lazy from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    get_opaque_trace_state,
    jaxprs_in_params,
    set_current_trace,
    take_current_trace,
)
lazy from jax.extend.source_info_util import user_context
lazy from jax.interpreters import ad, batching, mlir, partial_eval
lazy from jax.interpreters.ad import UndefinedPrimal, Zero
lazy from jaxlib import xla_client

__all__ = [
    "Jaxpr", "JaxprEqn", "Literal", "Primitive", "ShapedArray", "Trace", "UndefinedPrimal", "Var", "Zero",
    "buffer_callback", "eval_context", "mlir", "set_current_trace", "take_current_trace",
]  # fmt: skip

type Rule = Callable[..., Any]


# Tracing


def is_tracing() -> bool:
    """Tell whether a transformation is under way. Arguments cannot tell, as a closure may hide the tracer."""
    current = get_opaque_trace_state()
    with eval_context():
        return current != get_opaque_trace_state()


def classic_scan() -> AbstractContextManager[object]:
    """Switch `jax_scan3` off within a block, since its scan cannot be vmapped and ignores `reverse`."""
    try:
        return config.scan3(False)
    except ImportError, AttributeError:
        return nullcontext()


def trace(function: Callable[..., object], types: Sequence[Any]) -> Jaxpr:
    """Trace a function afresh, on arguments of these shapes and dtypes."""
    with classic_scan():
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*types)  # JAX has not cached this lambda.


def evaluate(jaxpr: Jaxpr, *arrays: Any) -> list[jax.Array]:
    """Apply a jaxpr to arrays or tracers."""
    return eval_jaxpr(jaxpr, jaxpr.consts, *arrays)


# Reading and transforming jaxprs


def all_equations(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield these equations, and those inside their loops, branches and calls."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from all_equations(inner.eqns)


def without_dead_code(
    jaxpr: Jaxpr, outputs: Sequence[bool] | None = None, inputs: Sequence[bool] | bool = True
) -> tuple[Jaxpr, list[bool]]:
    """Keep the flagged outputs, by default all, and what they need. Also return which inputs remain.

    The flagged inputs remain even if nothing reads them. A loop loses the parts of its carry that are dead.
    """
    outputs = [True] * len(jaxpr.outvars) if outputs is None else outputs
    return partial_eval.dce_jaxpr(jaxpr, outputs, inputs)


def with_constants_as_inputs(jaxpr: Jaxpr) -> Jaxpr:
    """Return the jaxpr with `jaxpr.consts` as its first inputs."""
    return jaxpr.with_consts([])


def with_tangents(jaxpr: Jaxpr, has_tangent: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Differentiate a jaxpr in forward mode. Also return which outputs have a tangent that is not zero.

    In the new jaxpr, the flagged inputs' tangents follow the inputs, and the outputs' follow the outputs.
    """
    return ad.jvp_jaxpr(jaxpr, has_tangent, False)


def is_custom_vjp_tangent(equation: JaxprEqn) -> bool:
    """Tell whether the equation stands for a `custom_vjp`'s tangents, so that its transpose is the rule."""
    return equation.primitive.name in ("custom_lin", "call_hi_primitive_linearized")


def setting_values(context: Any) -> object:
    """Return the values of JAX's settings in an equation's `ctx`, under which it was traced."""
    return context.configs


def settings_of(equation: JaxprEqn) -> AbstractContextManager[object]:
    """Restore, within a block, the configuration under which the equation was traced."""
    return equation.ctx.manager


def apply_equation(equation: JaxprEqn, *arrays: Any, caller: JaxprEqn | None = None) -> list[Any]:
    """Apply the equation's operation to other operands. A refusal will name its line, or its `caller`'s."""
    primitive = equation.primitive
    with settings_of(equation), user_context((caller or equation).source_info.traceback):
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def in_simpler_operations(equation: JaxprEqn) -> Callable[..., Sequence[jax.Array]]:
    """Return JAX's own definition of a `call_hi_primitive` equation, as a function of its operands."""
    return functools.partial(equation.primitive.to_lojax, **equation.params)


def source_lines(equation: JaxprEqn) -> list[tuple[str, int]]:
    """List the file and the line of each call that led to the equation, innermost first."""
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def sampler(name: str) -> Callable[..., jax.Array] | None:
    """Find one of the private functions behind `jax.random`'s operations, if this release has it."""
    return getattr(random_core, name, None)


# Devices


@functools.cache
def private_cpu() -> jax.Device | None:
    """Make a CPU device that runs a program on the thread that calls it, if this release can."""
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        return client.devices()[0]
    except ImportError, AttributeError, TypeError:
        return None


# New primitives


def register(
    primitive: Primitive, *, lower: Rule, batch: Rule, jvp: Rule, transpose: Rule, dce: Rule
) -> None:
    """Give a primitive its rules for JAX's transformations.

    Args:
        primitive: A primitive with several results.
        lower: `(context, *operands, **params)`, which returns MLIR values.
        batch: `(size, arrays, axes, **params)`, which returns the results and their mapped axes.
        jvp: `(arrays, tangents, **params)`, which returns the results and their tangents.
        transpose: `(cotangents, *arrays, **params)`, which returns a cotangent or `None` for each array.
        dce: `(used, equation)`, which returns which operands are needed, and a new equation or `None`.
    """

    def batch_rule(axis_data: Any, arrays: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        return batch(axis_data.size, arrays, axes, **params)

    mlir.register_lowering(primitive, lower)
    batching.fancy_primitive_batchers[primitive] = batch_rule
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    partial_eval.dce_rules[primitive] = lambda used, *rest: dce(used, rest[-1])


@functools.cache
def linear_identity(name: str, transpose: Rule) -> Primitive:
    """Make a primitive that returns its operand, and calls `transpose` in reverse mode."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    ad.deflinear2(primitive, transpose)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _, x: [x])
    return primitive
