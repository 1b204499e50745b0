"""From a jaxpr to a `Program`: calls are inlined, composite operations expanded, and the rest refused."""

import annotationlib
import functools
import inspect
import os
import sysconfig
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ncjax.kernel import arithmetic
from ncjax.kernel.expansions import EXPANSIONS
from ncjax.kernel.jax_internals import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    settings_of,
    source_lines,
    trace,
    without_dead_code,
)
from ncjax.kernel.operations import RULES
from ncjax.kernel.program import KernelProgram, Params, Shape, Step, Unsupported, Value, structural_key
from ncjax.kernel.rewrites import rewritten
from ncjax.kernel.simplifying import simplified
from ncjax.kernel.special import FORMULAS

type Aval = Any
"""One of JAX's abstract values, most of which have a shape and a dtype."""

_CUSTOM = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "call_hi_primitive")
_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "name", "random_clone", "stage")
_PRODUCTS = ("dot_general", "conv_general_dilated")
# These say what the types say too, or are hints. Any other parameter that a rule does not name is refused.
_IGNORED = {
    "accuracy", "allow_negative_indices", "indices_are_sorted", "new_dtype", "new_sizes", "out_sharding",
    "sharding", "unique_indices", "unroll", "update_consts", "weak_type",
}  # fmt: skip
_NCJAX, _JAX = (f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(jax.__file__).parent))
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), _NCJAX)
REFUSED = "refused"
"""A step that cannot be compiled, which matters only if its result is needed."""


def read(jaxpr: Jaxpr) -> KernelProgram:
    """Return the program to compile, or raise `Unsupported` if there is none."""
    program = _Reader(False).program(without_dead_code(jaxpr)[0])
    for step in program.all_steps():
        if step.name == REFUSED:
            raise Unsupported(step.params["reason"] + _location(step.params["line"]))
    if kind := _unsupported_type(program.outputs):
        raise Unsupported(f"a result {kind}")
    return program


def outline(jaxpr: Jaxpr) -> KernelProgram:
    """Return a program that only tells what depends on what, and may have steps that cannot be compiled.

    A function with its own derivative stays one step, since that may depend on more than its value does.
    """
    return _Reader(True).program(without_dead_code(jaxpr)[0])


def is_key(array: Aval) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _value(aval: Aval) -> Value:
    """Make a value of this type.

    A Threefry key becomes one 64-bit number, so that arrays of keys need no operations of their own.
    """
    shape: tuple[Any, ...] = tuple(
        n if jax.export.is_symbolic_dim(n) else int(n) for n in getattr(aval, "shape", ())
    )
    dtype: Any = getattr(aval, "dtype", "token")
    return Value(shape, np.dtype(np.uint64) if str(dtype) == "key<fry>" else dtype)


def _unsupported_type(values: Sequence[Value]) -> str | None:
    """Describe the first of these arrays that a kernel cannot hold, if there is one."""
    for value in values:
        dtype = value.dtype
        if not (isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype in (np.float32, np.float64))):
            return f"of type {dtype}"
        if not isinstance(value.size, int) or value.size >= 2**31:  # Vectors of indices have 32 bits.
            return f"of shape {value.shape}"
    return None


class _Reader:
    """Collects the steps of one program.

    In its methods, `line` is the equation whose source line a refusal names, where the refused operation's
    own line would lie in a library or belong to another caller.
    """

    def __init__(self, is_outline: bool) -> None:
        self._is_outline = is_outline
        self._steps: list[Step] = []
        self._unread: set[Value] = set()
        self._cpu_only: str | None = None
        self._scalars: dict[tuple[np.dtype, bytes], Value] = {}
        self._results: dict[Hashable, Sequence[Value]] = {}

    def program(
        self, jaxpr: Jaxpr, like: Sequence[Value] = (), taken: Sequence[int] | None = None
    ) -> KernelProgram:
        """Read a jaxpr as a program of its own.

        If `like` is given, the program has inputs of those types, and the jaxpr gets those at `taken`.
        """
        reader, like = _Reader(self._is_outline), like or [_value(v.aval) for v in jaxpr.invars]
        inputs = [Value(value.shape, value.dtype) for value in like]
        outputs = reader._inline(jaxpr, inputs if taken is None else [inputs[k] for k in taken], None)
        self._cpu_only = self._cpu_only or reader._cpu_only
        return KernelProgram(inputs, simplified(reader._steps, outputs), outputs, reader._cpu_only)

    def _inline(self, jaxpr: Jaxpr, inputs: Sequence[Value], line: JaxprEqn | None) -> Sequence[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, jaxpr.consts):
            values[variable] = self._constant(variable.aval, constant)

        def lookup(v: Var | Literal) -> Value:
            return self._constant(v.aval, v.val) if isinstance(v, Literal) else values[v]

        is_read = {id(v) for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for v in atoms}
        for equation in jaxpr.eqns:
            operands, outputs = list(map(lookup, equation.invars)), [_value(v.aval) for v in equation.outvars]
            self._unread.update(out for out, v in zip(outputs, equation.outvars) if id(v) not in is_read)
            step = Step(equation.primitive.name.replace("-", "_"), operands, outputs, equation.params)
            try:
                results = self._equation(step, equation, line)
            except Unsupported as reason:
                self._steps.append(
                    Step(REFUSED, operands, outputs, {"reason": str(reason), "line": line or equation})
                )
                results = outputs
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(lookup, jaxpr.outvars))

    def _constant(self, aval: Aval, constant: Any) -> Value:
        """Make a constant value. Scalars with equal bits share one, so that equal steps are recognised."""
        value = _value(aval)
        if _unsupported_type([value]):
            return value
        if is_key(aval):
            with jax.ensure_compile_time_eval():
                constant = np.array(jax.random.key_data(constant), order="C").view(value.dtype)
        value.constant = np.asarray(constant, value.dtype).reshape(value.shape)
        return (
            value if value.shape else self._scalars.setdefault((value.dtype, value.constant.tobytes()), value)
        )

    def _equation(self, step: Step, equation: JaxprEqn, line: JaxprEqn | None) -> Sequence[Value]:
        name, inputs, _, params = step
        if name in _IDENTITIES:
            return inputs
        if name in _CUSTOM and self._is_outline:
            raise Unsupported(name)
        if name in _CALLS:
            # JAX traces a jitted function once, so the lines inside may be another caller's.
            if name == "jit" and not _is_called_by_ncjax(equation):
                line = line or equation
            return self._inline(params.get("jaxpr") or params["call_jaxpr"], inputs, line)
        if name == "custom_vmap_call":  # Its rule is another way to the same results for each member.
            return self._inline(params["call"], inputs, line)
        if replacement := rewritten(equation):
            return self._inline(replacement, inputs, line or equation)
        if name == "cond" and inputs[0].constant is not None:
            return self._inline(params["branches"][int(inputs[0].constant)], inputs[1:], line)
        if name in ("scan", "while", "cond"):
            if not self._is_outline:
                _check(step, equation)
            return self._step(step._replace(params=self._bodies(step)))
        _check(step, equation)
        return self._operation(step._replace(params=_parameters(step, equation)), line or equation)

    def _operation(self, step: Step, line: JaxprEqn) -> Sequence[Value]:
        name, inputs, outputs, params = step
        function = EXPANSIONS.get(name) or FORMULAS.get(name) or RULES.get(name)
        if not function:
            raise Unsupported(name)
        if unknown := params.keys() - _keywords(function):
            raise Unsupported(f"{name} with {', '.join(sorted(unknown))}")
        if not self._cpu_only and _is_cpu_only(step):
            self._cpu_only = f"{name} of {outputs[0].dtype} on a GPU{_location(line)}"
        if name in EXPANSIONS:
            return self._expanded(step, function, line)
        if name in FORMULAS and not arithmetic.is_instruction(name, inputs[0].dtype):
            body = _formula(name, tuple(v.dtype for v in inputs), *params.items())
            return self._step(Step("formula", inputs, outputs, {"body": body}))
        if "update_jaxpr" in params:
            params["update_jaxpr"] = update = self.program(params["update_jaxpr"])
            if any(s.name not in arithmetic.NAMES or s.outputs[0].shape for s in update.steps):
                raise Unsupported(f"{name} with an update that is not elementwise")
        return self._step(step)

    def _expanded(self, step: Step, function: Callable[..., object], line: JaxprEqn) -> Sequence[Value]:
        """Inline an operation's expansion, without the results that nothing reads, such as eigenvectors."""
        name, inputs, outputs, params = step
        try:
            expanded = _traced(function, _types(inputs), params)
        except TypeError as error:  # JAX accepts rare types that the simpler operations do not.
            raise Unsupported(f"{name} on arrays of the types {_types(inputs)}") from error
        if _types(list(map(_value, expanded.out_avals))) != _types(outputs):
            raise Unsupported(f"{name} with results of the types {_types(outputs)}")
        is_read = [out not in self._unread for out in outputs]
        results = iter(
            self._inline(expanded if all(is_read) else without_dead_code(expanded, is_read)[0], inputs, line)
        )
        return [next(results) if flag else out for out, flag in zip(outputs, is_read)]

    def _step(self, step: Step) -> Sequence[Value]:
        """Append the step and return its outputs, or return those of an equal step before it."""
        key = (step.name, *step.inputs, *_types(step.outputs), structural_key(step.params))
        if key not in self._results:
            self._results[key] = step.outputs
            self._steps.append(step)
        return self._results[key]

    def _bodies(self, step: Step) -> Params:
        name, inputs, outputs, params = step
        if name == "cond":
            return {"branches": [self.program(branch) for branch in params["branches"]]}
        if name == "while":  # The test and the body have constants of their own. Here both get all.
            split, fixed = params["cond_nconsts"], len(inputs) - len(outputs)
            test = self.program(params["cond_jaxpr"], inputs, [*range(split), *range(fixed, len(inputs))])
            body = self.program(params["body_jaxpr"], inputs, range(split, len(inputs)))
            return dict(test=test, body=body, fixed=fixed, carried=len(outputs))
        # What is scanned has one axis fewer inside the body, which tells it from constants and the carry.
        body = self.program(params["jaxpr"])
        carried = sum(len(a.shape) == len(b.shape) for a, b in zip(outputs, body.outputs))
        fixed = sum(len(a.shape) == len(b.shape) for a, b in zip(inputs, body.inputs)) - carried
        return dict(
            body=body, fixed=fixed, carried=carried, length=params["length"], reverse=params["reverse"]
        )


def _check(step: Step, equation: JaxprEqn) -> None:
    """Refuse what an operation's rule cannot see from its parameters."""
    name, inputs, outputs, _ = step
    if kind := _unsupported_type([*inputs, *outputs]):
        raise Unsupported(f"{name} on an array {kind}")
    if name == "bitcast_convert_type" and inputs[0].shape != outputs[0].shape:
        raise Unsupported(f"{name} to another width")
    if name in _PRODUCTS and inputs[0].dtype.kind == "f" and outputs[0].dtype.kind != "f":
        raise Unsupported(f"{name} of floats with a result of type {outputs[0].dtype}")  # XLA rounds it last.
    if name in ("random_bits", "random_split", "random_gamma", "random_poisson"):
        with settings_of(equation):
            if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
                raise Unsupported(f"{name} without jax_threefry_partitionable")


def _is_cpu_only(step: Step) -> bool:
    """Tell whether the step needs the C library, or chooses a branch that a GPU would not take."""
    name, inputs, _, params = step
    if name == "platform_index":
        return any(names and ("cpu" in names) != ("cuda" in names) for names in params["platforms"])
    if name in FORMULAS and not arithmetic.is_instruction(name, inputs[0].dtype):
        return bool(_formula(name, tuple(v.dtype for v in inputs), *params.items()).cpu_only)
    return bool(inputs) and arithmetic.is_from_c(name, inputs[0].dtype)


def _parameters(step: Step, equation: JaxprEqn) -> Params:
    """Select the parameters that the operation's rule must understand."""
    params = {k: v for k, v in step.params.items() if v is not None and k not in _IGNORED}
    if isinstance(params.get("precision"), tuple):  # A CPU meets each level, but not a named algorithm.
        del params["precision"]
    if "fill_value" in params and is_key(equation.outvars[0].aval):  # It fills each of a key's words.
        params["fill_value"] = int(params["fill_value"]) * (2**32 + 1)
    return params


def _types(values: Sequence[Value]) -> list[tuple[Shape, np.dtype]]:
    return [(value.shape, value.dtype) for value in values]


@functools.cache
def _keywords(function: Callable[..., object]) -> set[str]:
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return {p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY}


def _traced(
    function: Callable[..., object], types: Sequence[tuple[Shape, np.dtype]], params: Params
) -> Jaxpr:
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return trace(functools.partial(function, **params), [jax.ShapeDtypeStruct(*t) for t in types])


@functools.lru_cache(256)
def _formula(name: str, dtypes: tuple[np.dtype, ...], *params: tuple[str, Hashable]) -> KernelProgram:
    return read(_traced(FORMULAS[name], [((), dtype) for dtype in dtypes], dict(params)))


def _is_called_by_ncjax(equation: JaxprEqn) -> bool:
    """Tell whether ncjax made the call, as the training loop does with the user's functions inside."""
    callers = (file for file, _ in source_lines(equation) if not file.startswith(_JAX))
    return next(callers, "").startswith(_NCJAX)


def _location(line: JaxprEqn) -> str:
    """Say where the user's own code made the equation, if that is known."""
    own = (f" at {file}:{number}" for file, number in source_lines(line) if not file.startswith(_LIBRARIES))
    return next(own, "")
