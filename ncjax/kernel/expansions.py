"""Composite operations, written in JAX in terms of simpler ones. To add one, add a function to the table."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun

from ncjax.kernel.program import Shape, Unsupported

_LONGEST = 2**13
"""Beyond this length, a sorting network is slow, and one running total loses digits."""

EXPANSIONS: dict[str, Callable[..., Any]] = {
    "stack": lambda *x, axis: lax.concatenate([jnp.expand_dims(a, axis) for a in x], axis),
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, k, axis, False) for k in range(x.shape[axis])],
    "split": lambda x, *, sizes, axis: [
        lax.slice_in_dim(x, end - n, end, axis=axis) for n, end in zip(sizes, np.cumsum(sizes))
    ],
    "tile": lambda x, *, reps: lax.broadcast_in_dim(
        x, np.column_stack([reps, x.shape]).ravel().tolist(), range(1, 2 * x.ndim, 2)
    ).reshape(np.multiply(reps, x.shape).tolist()),
    "platform_index": lambda *, platforms: np.int32([p is None or "cpu" in p for p in platforms].index(True)),
}

# These two exist only between an expansion and the generator's rule for them.
_threefry, _windows = Primitive("threefry"), Primitive("windows")
_threefry.def_abstract_eval(
    lambda key, counter: key.update(shape=jnp.broadcast_shapes(key.shape, counter.shape))
)


@_windows.def_abstract_eval
def _window_shape(x: Any, *, sizes: Shape, strides: Shape, dilations: Shape) -> Any:
    """The places of a window in x, and then the places within it."""
    counts = (
        max(0, (n - (k - 1) * d - 1) // s + 1) for n, k, s, d in zip(x.shape, sizes, strides, dilations)
    )
    return x.update(shape=(*counts, *sizes))


def expansion(function: Callable[..., Any]) -> Callable[..., Any]:
    EXPANSIONS[function.__name__.lstrip("_")] = function
    return function


@expansion
def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    if exponent_bits < jnp.finfo(x.dtype).nexp or mantissa_bits < jnp.finfo(x.dtype).nmant:
        raise Unsupported("reduce_precision")
    return x


# Random numbers. A key here is one number, with its first word in the low half.


@expansion
def _random_split(keys: Array, *, shape: Shape) -> Array:
    counter = sum(
        (lax.broadcasted_iota(jnp.uint32, shape, a) * math.prod(shape[a + 1 :]) for a in range(len(shape))),
        jnp.zeros(shape, jnp.uint32),
    )
    counter = lax.expand_dims(counter, range(keys.ndim)).astype(jnp.uint64) << 32
    return _threefry.bind(lax.expand_dims(keys, range(keys.ndim, counter.ndim)), counter)


@expansion
def _random_bits(keys: Array, *, bit_width: int, shape: Shape, num_streams: int = 1) -> Any:
    pairs = _random_split(keys, shape=shape)
    words = pairs.astype(jnp.uint32), (pairs >> 32).astype(jnp.uint32)
    if num_streams == 1:
        return (
            pairs << 32 | pairs >> 32 if bit_width == 64 else (words[0] ^ words[1]).astype(f"uint{bit_width}")
        )
    if (num_streams, bit_width) != (2, 32):
        raise Unsupported(f"random_bits in {num_streams} streams")
    return words


@expansion
def _random_fold_in(keys: Array, data: Array) -> Array:
    return _threefry.bind(*jnp.broadcast_arrays(keys, data.astype(jnp.uint32).astype(jnp.uint64) << 32))


@expansion
def _random_seed(seeds: Array, *, impl: Any) -> Array:
    bits = (
        seeds.astype(jnp.uint64) if seeds.dtype.itemsize == 8 else seeds.astype(jnp.uint32).astype(jnp.uint64)
    )
    return bits << 32 | bits >> 32


@expansion
def _random_wrap(words: Array, *, impl: Any) -> Array:
    return words[..., 0].astype(jnp.uint64) | words[..., 1].astype(jnp.uint64) << 32


@expansion
def _random_unwrap(keys: Array) -> Array:
    return jnp.stack([keys.astype(jnp.uint32), (keys >> 32).astype(jnp.uint32)], -1)


def _jaxs_own(name: str) -> Callable[..., Array]:
    """JAX hides two samplers inside operations. Only its own code is sure to draw the same numbers."""
    if not (sampler := getattr(inspect.getmodule(jax.random.loggamma), name, None)):
        raise Unsupported(f"this release's {name}")
    return lambda keys, *a, **k: sampler(
        jax.random.wrap_key_data(_random_unwrap(keys), impl="threefry2x32"), *a, **k
    )


@expansion
def _random_gamma(keys: Array, a: Array, *, log_space: bool) -> Array:
    keys, draw = _random_split(keys, shape=(math.prod(a.shape[keys.ndim :]),)), _jaxs_own("_gamma_one")
    return lax.map(lambda pair: draw(*pair, log_space), (keys.ravel(), a.ravel())).reshape(a.shape)


@expansion
def _random_poisson(keys: Array, mean: Array, *, dtype: Any) -> Array:
    return _jaxs_own("_poisson_impl_local")(keys, mean, dtype=dtype)


# Reductions


def _first_extreme(extreme: Callable[..., Array], x: Array, *, axes: Shape, index_dtype: Any) -> Array:
    is_it = (x == extreme(x, axes, keepdims=True)) | (x != x)
    return jnp.where(is_it, lax.broadcasted_iota(index_dtype, x.shape, axes[0]), x.shape[axes[0]]).min(axes)


def _cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    if x.shape[axis] > _LONGEST:
        raise Unsupported(f"a cumulative operation over {x.shape[axis]} numbers")
    if not x.size:
        return x
    rows, first = jnp.moveaxis(x, axis, 0), (x.shape[axis] - 1) * reverse

    def turn(total: Array, numbered: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(numbered[0] == first, numbered[1], combine(total, numbered[1])),) * 2

    return jnp.moveaxis(
        lax.scan(turn, rows[0], (lax.iota(jnp.int32, len(rows)), rows), reverse=reverse)[1], 0, axis
    )


@expansion
def _reduce(*operands: Array, computation: Any, jaxpr: Any, dimensions: Shape) -> Any:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    kept, combine = [n for a, n in enumerate(arrays[0].shape) if a not in dimensions], jaxpr_as_fun(jaxpr)
    for _ in kept:
        combine = jax.vmap(combine)
    length = math.prod(arrays[0].shape[a] for a in dimensions)
    rows = [jnp.moveaxis(x, dimensions, range(len(dimensions))).reshape(length, *kept) for x in arrays]
    return lax.scan(
        lambda totals, row: (combine(*totals, *row), None), [jnp.full(kept, s) for s in starts], rows
    )[0]


# Sorting


def _ordered(x: Array) -> Array:
    """Integers in the order of x's bits: −NaN, −∞, …, −0, 0, …, ∞, NaN."""
    if x.dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _order(keys: Sequence[Array], axis: int) -> Array:
    """A stable argsort, by a bitonic network whose every comparator ascends, so that any length will do."""
    if (length := keys[0].shape[axis]) > _LONGEST:
        raise Unsupported(f"sorting {length} numbers")
    masks = [
        2**k - 1 if j == k else 2 ** (j - 1)
        for k in range(1, (length - 1).bit_length() + 1)
        for j in range(k, 0, -1)
    ]
    rows = [jnp.moveaxis(x, axis, 0) for x in (*keys, lax.broadcasted_iota(jnp.int32, keys[0].shape, axis))]

    def stage(rows: list[Array], mask: Array) -> tuple[list[Array], None]:
        own = lax.iota(jnp.int32, length)
        partner = jnp.where(own ^ mask < length, own ^ mask, own)
        others = [x.at[partner].get(mode="clip", wrap_negative_indices=False) for x in rows]
        precedes = others[-1] < rows[-1]
        for x, other in zip(rows[-2::-1], others[-2::-1]):
            precedes = (other < x) | ((other == x) & precedes)
        swaps = precedes == lax.expand_dims(own < partner, range(1, precedes.ndim))
        return [jnp.where(swaps, other, x) for x, other in zip(rows, others)], None

    return jnp.moveaxis(lax.scan(stage, rows, np.int32(masks))[0][-1] if length else rows[-1], 0, axis)


@expansion
def _sort(*arrays: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
    plain = [
        jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x)) if x.dtype.kind == "f" else x
        for x in arrays[:num_keys]
    ]
    order = _order(list(map(_ordered, plain)), dimension)
    return [jnp.take_along_axis(x, order, dimension, mode="clip") for x in arrays]


@expansion
def _top_k(x: Array, *, k: int, axis: int, is_stable: bool = True) -> tuple[Array, Array]:
    order = lax.slice_in_dim(_order([~_ordered(x)], axis), 0, k, axis=axis)
    return jnp.take_along_axis(x, order, axis, mode="clip"), order


# Windows


def _slid(
    x: Array,
    filling: Any,
    sizes: Shape,
    strides: Shape,
    padding: Any,
    gaps: Shape = (),
    dilations: Shape = (),
) -> Array:
    margins = [(*margin, gap - 1) for margin, gap in zip(padding, gaps or [1] * x.ndim)]
    x = lax.pad(x, jnp.array(filling, x.dtype), margins) if np.any(margins) else x
    return _windows.bind(
        x, sizes=tuple(sizes), strides=tuple(strides), dilations=tuple(dilations or [1] * x.ndim)
    )


def _pool(
    reduce: Callable[..., Array],
    x: Array,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Any,
    base_dilation: Shape,
    window_dilation: Shape,
) -> Array:
    ends = (
        (-np.inf, np.inf)
        if x.dtype.kind == "f"
        else (0, 1)
        if x.dtype == bool
        else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    )
    filling = {lax.reduce_max: ends[0], lax.reduce_min: ends[1]}.get(reduce, 0)
    return reduce(
        _slid(x, filling, window_dimensions, window_strides, padding, base_dilation, window_dilation),
        range(x.ndim, 2 * x.ndim),
    )


@expansion
def _select_and_scatter_add(
    source: Array,
    x: Array,
    *,
    select_prim: Any,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Any,
) -> Array:
    """The gradient of pooling: each window's first extreme, as the comparison finds it, gets the source."""
    values, spots = (
        jnp.moveaxis(
            _slid(a, filling, window_dimensions, window_strides, padding).reshape(*source.shape, -1), -1, 0
        )
        for a, filling in (
            (x, -np.inf if select_prim is lax.ge_p else np.inf),
            (lax.iota(jnp.int32, x.size).reshape(x.shape), x.size),
        )
    )

    def compare(best: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Any, None]:
        return tuple(map(partial(jnp.where, select_prim.bind(best[0], new[0])), best, new)), None

    spot = lax.scan(compare, (values[0], spots[0]), (values[1:], spots[1:]))[0][1]
    return jnp.zeros(x.size, x.dtype).at[spot].add(source, mode="drop").reshape(x.shape)


@expansion
def _conv_general_dilated(
    x: Array, w: Array, *, window_strides: Shape, padding: Any, lhs_dilation: Shape, rhs_dilation: Shape,
    dimension_numbers: Any, feature_group_count: int, batch_group_count: int, precision: Any = None,
) -> Array:  # fmt: skip
    x, w, rank = x.transpose(dimension_numbers.lhs_spec), w.transpose(dimension_numbers.rhs_spec), x.ndim
    sizes, strides, gaps, dilations = (
        (1, 1, *a) for a in (w.shape[2:], window_strides, lhs_dilation, rhs_dilation)
    )
    x = _slid(x, 0, sizes, strides, [(0, 0), (0, 0), *padding], gaps, dilations).squeeze((rank, rank + 1))
    groups, batch = feature_group_count * batch_group_count, len(x) // batch_group_count
    if batch_group_count > 1:
        x = x.reshape(groups, batch, *x.shape[1:])
    else:
        x = x.reshape(batch, groups, w.shape[1], *x.shape[2:]).swapaxes(0, 1)
    w = w.reshape(groups, len(w) // groups, *w.shape[1:])
    y = lax.dot_general(x, w, (((2, *range(rank + 1, x.ndim)), range(2, w.ndim)), ((0,), (0,))))
    y = jnp.moveaxis(y, (0, -1), (1, 2)).reshape(batch, w.shape[0] * w.shape[1], *y.shape[2:-1])
    return y.transpose(np.argsort(dimension_numbers.out_spec))


EXPANSIONS |= {
    f"{name}_to": lambda x, y, name=name: getattr(lax, name)(_ordered(x), _ordered(y))
    for name in ("eq", "le", "lt")
}
_COMBINE = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min, "logsumexp": jnp.logaddexp}
EXPANSIONS |= {f"cum{name}": partial(_cumulative, combine) for name, combine in _COMBINE.items()}
EXPANSIONS |= {f"arg{name}": partial(_first_extreme, getattr(jnp, name)) for name in ("max", "min")}
EXPANSIONS |= {
    f"reduce_window_{name}": partial(_pool, getattr(lax, f"reduce_{name}")) for name in ("sum", "max", "min")
}
