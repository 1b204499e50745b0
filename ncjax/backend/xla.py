"""What is known about XLA's CPU compiler. It changes speed and rounding only; `plain_jax` does without."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from ncjax.backend.jaxprs import equations, evaluate, types
from ncjax.backend.trees import is_key

LANES = 16
"""Float32 numbers in the widest vector register."""

SHORTEST_LOOP = 64
"""Inside one kernel, LLVM unrolls a shorter innermost loop, and then leaves it scalar."""

_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # The next level up unrolls short loops, and so leaves them scalar.
    "xla_backend_optimization_level": 2,
    # The YNN library is good at matrix products, and slow at the small sums that it would also take over.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}

ELEMENTWISE = frozenset(
    """abs add add_any and atan ceil clamp convert_element_type copy cos div eq erf
    erf_inv exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not
    or pow rem round rsqrt select_n shift_left shift_right_logical sign sin sqrt square stop_gradient sub tan
    tanh xor""".split()  # noqa: SIM905
)

# Scatters, sorts and library calls fail inside one kernel, so only operations known to work are let in.
_KERNEL_SAFE = ELEMENTWISE | frozenset(
    """bitcast_convert_type broadcast_in_dim concatenate cond custom_jvp_call custom_vmap_call dynamic_slice
    dynamic_update_slice gather iota jit optimization_barrier pad random_unwrap random_wrap reduce reduce_and
    reduce_or reshape scan slice split squeeze stack transpose unstack while xla_metadata_value
    """.split()  # noqa: SIM905
)


@functools.cache
def cpu_options() -> dict[str, Any]:
    """The options that this jaxlib accepts: experimental ones come and go between releases."""
    cpu = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    probe = jax.jit(lambda: 0, out_shardings=cpu).lower()

    def accepted(name: str) -> bool:
        try:
            probe.compile({name: _OPTIONS[name]})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _OPTIONS.items() if accepted(name)}


def _fits_a_kernel(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "dot_general":  # Of all products, XLA writes out only matrix × vector.
        return [each.ndim for each in types(equation)] == [2, 1, 1] and all(
            each.dtype in (np.float32, np.float64) for each in types(equation)
        )
    return equation.primitive.name in _KERNEL_SAFE


def one_kernel(loop: Callable[..., list[jax.Array]], *args: jax.Array) -> list[jax.Array]:
    """Have XLA compile `loop` whole where it can, not as one runtime call per operation."""
    traced = jax.make_jaxpr(loop)(*args)
    operands = [*traced.consts, *args]

    def run(*operands: jax.Array) -> list[jax.Array]:
        return evaluate(traced.jaxpr, operands)

    if not all(map(_fits_a_kernel, equations(traced.jaxpr))) or any(
        is_key(a) or not a.size for a in operands
    ):
        return run(*operands)

    # jaxlib 0.10 aborts the process if a kernel has an operand that it does not read. The witness reads them
    # all, and the barriers stop the compiler from folding an operand away or dropping the witness.
    @jax.jit
    def kernel(*operands: jax.Array) -> tuple[list[jax.Array], Any]:
        return run(*operands), sum(a[(0,) * a.ndim].astype(np.float32) for a in operands)

    results, witness = kernel(*lax.optimization_barrier(operands))
    witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((results, witness))[0]


def materialized(arrays: Any) -> Any:
    """A tree of arrays, all computed before any use. XLA fuses through a bare barrier, but not a call."""
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(arrays), inlineable="false")


def matrix_times_vector(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """XLA has fast code of its own for this, even in a kernel, so long as nothing is fused into it."""
    # On a CPU the default precision is the full one, and asking for the highest gets slower code.
    return materialized(lax.dot(materialized(matrix), materialized(vector), precision=lax.Precision.DEFAULT))


def after(array: jax.Array, index: jax.Array) -> jax.Array:
    """`index`, once `array` is there. jaxlib 0.12 breaks up a kernel that could read two tables at once."""
    return index + (array[(0,) * array.ndim] > np.inf)


# Inside a user's `jit` the options above do not apply, and YNN takes every reduction that it recognises,
# which fails inside one kernel. These reducers are the usual ones in disguise.
REDUCERS: dict[str, tuple[Callable[[Any, Any], Any], float]] = {
    "reduce_sum": (lambda u, v: u - (-v), 0.0),
    "reduce_max": (lambda u, v: -lax.min(-u, -v), -np.inf),
    "reduce_min": (lambda u, v: -lax.max(-u, -v), np.inf),
}


def disguised_reduction(name: str, operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    reducer, identity = REDUCERS[name]
    return lax.reduce(operand, np.array(identity, operand.dtype), reducer, tuple(axes))
