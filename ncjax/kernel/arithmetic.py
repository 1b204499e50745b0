"""The table of elementwise operations. Where LLVM leaves a result undefined, these give XLA's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ncjax.kernel.code import BOOL, INT32, Affine, Code, Number, constant, index_of, type_of
from ncjax.kernel.program import KernelProgram, Params, Value

_INSTRUCTIONS = {  # For floats, signed integers, and unsigned ones or booleans. An @ marks an intrinsic.
    "add": ("fadd", "add", "add"),
    "add_any": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "max": ("@maximum", "@smax", "@umax"),
    "min": ("@minimum", "@smin", "@umin"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right_logical": ("", "lshr", "lshr"),
    "shift_right_arithmetic": ("", "ashr", "ashr"),
    "population_count": ("", "@ctpop", "@ctpop"),
    "neg": ("fneg", "", ""),
    "abs": ("@fabs", "", ""),
    "sqrt": ("@sqrt", "", ""),
    "floor": ("@floor", "", ""),
    "ceil": ("@ceil", "", ""),
    "fmuladd": ("@fmuladd", "", ""),
    "fma": ("@fma", "", ""),
}
_CYCLES = {"fdiv": 4, "@sqrt": 5, "@maximum": 1, "@minimum": 1}
_FROM_C = ("cbrt", "lgamma")
_FROM_C_IN_FLOAT64 = ("sin", "cos", "tan", "pow")


def is_instruction(name: str, dtype: np.dtype) -> bool:
    """Tell whether an instruction serves this type, in place of the formula in `special`."""
    return is_from_c(name, dtype) or bool(_instruction(name, dtype))


def is_from_c(name: str, dtype: np.dtype) -> bool:
    """Tell whether the operation calls the C library, which a GPU does not have."""
    return name in _FROM_C or (name in _FROM_C_IN_FLOAT64 and dtype == np.float64)


def apply(b: Code, name: str, *x: Number, to: Any = None, **params: Any) -> Number:
    """Emit one operation on any mixture of scalars and vectors. `to` is a conversion's result type."""
    count = max(each.count for each in x)
    x = tuple(b.splat(each, count) for each in x)
    if name in _FROM_C or name in _FROM_C_IN_FLOAT64:
        return _from_c(b, name, *x)
    if name in ("convert_element_type", "bitcast_convert_type"):
        return OPERATIONS[name](b, *x, to)
    return OPERATIONS[name](b, *x, **params) if name in OPERATIONS else _plain(b, name, *x)


def _instruction(name: str, dtype: np.dtype) -> str:
    for_floats, for_signed, for_unsigned = _INSTRUCTIONS.get(name, ("", "", ""))
    return {"f": for_floats, "i": for_signed}.get(dtype.kind, for_unsigned)


def _plain(b: Code, name: str, *x: Number, cycles: float = 0.35) -> Number:
    dtype, count, instruction = x[0].dtype, x[0].count, _instruction(name, x[0].dtype)
    cycles = _CYCLES.get(instruction, cycles)
    if (name, dtype) in b.intrinsics:
        return b.call(b.intrinsics[name, dtype], dtype, count, *x, cycles=cycles)
    if instruction.startswith("@"):
        return b.call(f"llvm.{instruction[1:]}", dtype, count, *x, cycles=cycles)
    text = f"{instruction} {x[0].type} {', '.join(each.text for each in x)}"
    return b.emit(text, BOOL if "cmp" in instruction else dtype, count, cycles)


def select(b: Code, condition: Number, chosen: Number, otherwise: Number) -> Number:
    return apply(b, "select_n", condition, otherwise, chosen)


def _select(b: Code, which: Number, result: Number, *cases: Number) -> Number:
    for k, case in enumerate(cases, 1):
        is_it = which if which.dtype == BOOL else apply(b, "ge", which, constant(k, which.dtype))
        result = _either(b, is_it, case, result)
    return result


def _either(b: Code, condition: Number, chosen: Number, otherwise: Number) -> Number:
    """Emit a select. Two that fall back on one number become one, as their conditions seldom change."""
    if chosen == otherwise:
        return chosen
    if (inner := b.selects.get(chosen)) and inner[2] == otherwise:
        # Unlike an `and`, this ignores an inner condition that is undefined where the outer one fails.
        condition, chosen = select(b, condition, inner[0], constant(False, BOOL)), inner[1]
    result = b.emit(f"select {condition}, {chosen}, {otherwise}", chosen.dtype, chosen.count)
    b.selects[result] = condition, chosen, otherwise
    return result


def _divide(name: str) -> Callable[..., Number]:
    def divide(b: Code, x: Number, y: Number) -> Number:
        """x / 0 is −1, with the remainder x. The least integer over −1 is itself."""
        if x.dtype.kind == "f" or y.constant not in (None, 0, -1):
            return _plain(b, name, x, y, cycles=20 * x.count if x.dtype.kind == "f" else 2)
        zero, one, minus_one = (constant(k, x.dtype) for k in (0, 1, -1))
        traps = by_zero = apply(b, "eq", y, zero)
        if x.dtype.kind == "i":
            least = apply(b, "eq", x, constant(np.iinfo(x.dtype).min, x.dtype))
            traps = apply(b, "or", by_zero, apply(b, "and", least, apply(b, "eq", y, minus_one)))
        result = _plain(b, name, x, select(b, traps, one, y), cycles=2 * x.count)
        return select(b, by_zero, minus_one if name == "div" else x, result)

    return divide


def _shift(name: str) -> Callable[..., Number]:
    def shift(b: Code, x: Number, y: Number) -> Number:
        """By the width or more, every bit is shifted out."""
        bits = 8 * x.dtype.itemsize
        if y.constant is not None and 0 <= y.constant < bits:
            return _plain(b, name, x, y)
        y = y._replace(dtype=np.dtype(f"u{x.dtype.itemsize}"))
        most = constant(bits - 1, y.dtype)
        shifted = _plain(b, name, x, apply(b, "min", y, most))
        if name == "shift_right_arithmetic":
            return shifted
        return select(b, apply(b, "le", y, most), shifted, constant(0, x.dtype))

    return shift


def _cast(b: Code, instruction: str, x: Number, to: np.dtype) -> Number:
    if x.type == type_of(to, x.count):
        return Number(x.text, to, x.count)
    cycles = 0 if instruction == "bitcast" else 0.35
    return b.emit(f"{instruction} {x} to {type_of(to, x.count)}", to, x.count, cycles)


def convert(b: Code, x: Number, to: np.dtype) -> Number:
    is_signed, narrows = x.dtype.kind == "i", to.itemsize < x.dtype.itemsize
    if to == BOOL:
        return apply(b, "ne", x, constant(0, x.dtype))
    if x.dtype.kind == "f":
        return _cast(b, "fptrunc" if narrows else "fpext", x, to) if to.kind == "f" else _saturated(b, x, to)
    if to.kind == "f":
        return _cast(b, "sitofp" if is_signed else "uitofp", x, to)
    return _cast(b, "trunc" if narrows else "sext" if is_signed else "zext", x, to)


def _saturated(b: Code, x: Number, to: np.dtype) -> Number:
    """Round a float towards zero, and clamp it to the integer type's range. NaN becomes 0."""
    low, high = np.iinfo(to).min, np.iinfo(to).max
    result = _cast(b, "fptosi" if to.kind == "i" else "fptoui", x, to)
    result = select(b, apply(b, "ge", x, constant(float(high + 1), x.dtype)), constant(high, to), result)
    result = select(b, apply(b, "le", x, constant(low, x.dtype)), constant(low, to), result)
    return select(b, apply(b, "ne", x, x), constant(0, to), result)


def _from_c(b: Code, name: str, *x: Number) -> Number:
    """Call the C library's function in float64, for one element after another."""
    double = np.dtype(np.float64)
    arguments = ", ".join(["double"] * len(x))
    b.declare(f"double @{name}({arguments}) nounwind willreturn memory(none)")
    columns = zip(*(b.scalars(convert(b, each, double)) for each in x))
    return convert(b, b.vector([b.call(name, double, 1, *each, cycles=40) for each in columns]), x[0].dtype)


def compute(b: Code, *x: Number, body: KernelProgram) -> Number:
    """Emit a program of elementwise steps on scalars."""
    numbers = dict(zip(body.inputs, x, strict=True))

    def lookup(value: Value) -> Number:
        return numbers[value] if value.constant is None else constant(value.constant, value.dtype)

    for name, inputs, (out,), params in body.steps:
        numbers[out] = apply(b, name, *map(lookup, inputs), to=out.dtype, **params)
    return lookup(body.outputs[0])


OPERATIONS: dict[str, Callable[..., Number]] = {
    "div": _divide("div"),
    "rem": _divide("rem"),
    **{name: _shift(name) for name in _INSTRUCTIONS if name.startswith("shift")},
    "not": lambda b, x: apply(b, "xor", x, constant(-1, x.dtype)),
    "clz": lambda b, x: b.call("llvm.ctlz", x.dtype, x.count, x, "i1 false"),
    "round": lambda b, x, *, rounding_method: b.call(
        "llvm.roundeven" if rounding_method else "llvm.round", x.dtype, x.count, x
    ),
    "multiply_subtract": lambda b, x, y, z: apply(b, "fmuladd", x, y, _plain(b, "neg", z, cycles=0)),
    "subtract_multiply": lambda b, x, y, z: apply(b, "fmuladd", _plain(b, "neg", x, cycles=0), y, z),
    "select_n": _select,
    "convert_element_type": convert,
    "bitcast_convert_type": lambda b, x, to: _cast(b, "bitcast", x, to),
    "formula": compute,
}
NAMES = frozenset([*_INSTRUCTIONS, *OPERATIONS, *_FROM_C, *_FROM_C_IN_FLOAT64])


def cost(name: str, params: Params) -> int:
    """Estimate an operation's cost, in additions."""
    if name == "formula":
        return sum(cost(step.name, step.params) for step in params["body"].steps)
    if name in ("div", "rem", "sqrt"):
        return 8
    return 200 if name in _FROM_C or name in _FROM_C_IN_FLOAT64 else 1


def clamp_index(b: Code, start: Number, limit: int) -> tuple[Affine, Number]:
    """Clamp an index from data to the range 0 to `limit`, and also return whether it was in range."""
    high = constant(min(limit, np.iinfo(start.dtype).max), start.dtype)
    inside = apply(b, "min", apply(b, "max", start, constant(0, start.dtype)), high)
    index = convert(b, inside, INT32 if start.count > 1 else b.index_type)
    return index_of(index) if limit > 0 else Affine(), apply(b, "eq", inside, start)


def any_lane(b: Code, flags: Number) -> Number:
    return b.call("llvm.vector.reduce.or", BOOL, 1, flags, cycles=1) if flags.count > 1 else flags


def all_of(b: Code, flags: Sequence[Number]) -> Number:
    result = constant(True, BOOL)
    for flag in flags:
        result = apply(b, "and", result, flag)
    return result
