"""What has no kernel runs on every core too: XLA compiles one share of the members, and threads run it.

XLA runs a program's loops on one core, whatever is in them. So the program calls back into Python, where
threads take the shares.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import joblib
import numpy as np

from ncjax.kernel import jax_internals
from ncjax.kernel.blocks import Grid
from ncjax.kernel.call import Arrays, Call, Flat, as_bits, from_bits, over
from ncjax.kernel.cpu import native
from ncjax.kernel.cpu.xla_cost import traffic, xla_cycles
from ncjax.kernel.reading import is_key, outline
from ncjax.kernel.target import Launch

_CYCLES_TO_SHARE, _COPIES = 3e6, 4
"""Sharing costs a millisecond, and as much as so many passes through the operands and the results."""
_threads = ThreadPoolExecutor(joblib.cpu_count(), "ncjax share")


def shares(call: Call, grid: Grid) -> int:
    """Return into how many shares to cut the members. It is 1 if XLA alone would be as quick."""
    cores, members = joblib.cpu_count(), math.prod(grid.sizes)
    count = min(cores, max(grid.sizes, default=1))
    if count < 2 or not _can_be_cut(call) or not jax_internals.private_cpu():
        return 1
    program, flags, width = outline(call.jaxpr), [any(each) for each in grid.mapped], native.host().width
    moved = traffic([*program.inputs, *program.outputs], [*flags, *[True] * len(program.outputs)], members)
    together = xla_cycles(program, flags, members, width, cores)
    apart = xla_cycles(program, flags, -(-members // count), width, 1)
    return count if apart + _CYCLES_TO_SHARE + _COPIES * moved < together else 1


def _can_be_cut(call: Call) -> bool:
    """Tell whether NumPy can hold the arrays, and whether each member's result ignores the others.

    Under `jax.vmap`, `rbg` keys all draw from the first member's.
    """
    ends, equations = call.jaxpr.in_avals + call.jaxpr.out_avals, jax_internals.all_equations(call.jaxpr.eqns)
    draws_together = any(
        equation.primitive.name == "rng_bit_generator" or any("rbg" in str(v.aval) for v in equation.invars)
        for equation in equations
    )
    return not draws_together and all(
        str(a.dtype) == "key<fry>" if is_key(a) else a.dtype.kind in "biufc" for a in ends
    )


def launch(call: Call, grid: Grid, count: int) -> Launch:
    """Return the way to run the call in so many shares of its longest axis.

    The last share overlaps the one before, so that all have one shape and need one program.
    """
    axis = int(np.argmax(grid.sizes))
    size, length = grid.sizes[axis], -(-grid.sizes[axis] // count)
    share = over(grid._replace(sizes=(*grid.sizes[:axis], length, *grid.sizes[axis + 1 :])), call)

    def of_share(arrays: Sequence[np.ndarray], first: int) -> list[np.ndarray]:
        return [
            a[_along(sum(flags[:axis]), first, length)] if flags[axis] else a
            for a, flags in zip(arrays, grid.mapped)
        ]

    def run(results: Sequence[jax.ShapeDtypeStruct], operands: Arrays) -> Arrays:
        blanks = [np.broadcast_to(np.zeros((), a.dtype), a.shape) for a in operands]
        compiled = _compiled(call, share, of_share(blanks, 0))

        def fill(_: object, outputs: Sequence[np.ndarray], *inputs: np.ndarray) -> None:
            def one(first: int) -> None:
                start = min(first, size - length)
                with (
                    jax.enable_x64(),
                    jax.transfer_guard("allow"),
                    jax.debug_nans(False),
                    jax.debug_infs(False),
                ):
                    found = compiled(*of_share(list(map(np.asarray, inputs)), start))
                    for output, each in zip(outputs, found):
                        new = np.asarray(each)[_along(axis, first - start, length)]
                        np.asarray(output)[_along(axis, first, length)] = new

            _on_every_core(one, range(0, size, length))

        return jax_internals.buffer_callback(fill, list(results))(*operands)

    return run


def _on_every_core(task: Callable[[int], None], arguments: range) -> None:
    """Run the task for each argument. This thread takes what no other has begun, so none waits in line."""
    futures = {argument: _threads.submit(task, argument) for argument in arguments[1:]}
    try:
        task(arguments[0])
        for argument, future in reversed(futures.items()):
            if future.cancel():
                task(argument)
            else:
                future.result()
    finally:  # After an error, no thread may go on writing to results that XLA has freed.
        wait([future for future in futures.values() if not future.cancel()])


def _along(axis: int, first: int, length: int) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(first, first + length)


def _compiled(call: Call, share: Flat, examples: Sequence[np.ndarray]) -> Flat:
    """Compile a share for a device of its own, since the caller's is busy waiting for it."""

    def in_bits(*arrays: jax.Array) -> Arrays:
        return as_bits(share(*from_bits(arrays, call.jaxpr.in_avals)))

    device = jax.sharding.make_single_device_sharding(jax_internals.private_cpu())
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=device) for a in examples]
    with jax_internals.eval_context():
        return jax.jit(in_bits, out_shardings=device).lower(*types).compile()
