"""From a jaxpr to a `Program`: calls are inlined, composite operations expanded, and waste removed."""

import functools
import inspect
import os
import sysconfig
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe

from ncjax.kernel import arithmetic
from ncjax.kernel.expansions import EXPANSIONS
from ncjax.kernel.program import Program, Step, Unsupported, Value
from ncjax.kernel.scope import RULES
from ncjax.kernel.special import FORMULAS

_CUSTOM = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")
_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "name", "random_clone")
# These say what the types say too, or are hints. Any other parameter that a rule does not name is refused.
_IGNORED = frozenset(
    """accuracy allow_negative_indices indices_are_sorted new_dtype new_sizes out_sharding
    preferred_element_type sharding unique_indices update_consts weak_type""".split()  # noqa: SIM905
)
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), os.path.dirname(__file__))


def read(jaxpr: Any, opaque_derivatives: bool = False) -> Program:
    """With `opaque_derivatives`, a function with its own derivative stays one step, which cannot be compiled."""
    jaxpr = core.ClosedJaxpr(pe.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), True)[0], jaxpr.consts)
    program = _Reader(opaque_derivatives).program(jaxpr)
    if unknown := [value.dtype for value in program.outputs if not _is_supported(value.dtype)]:
        raise Unsupported(f"a result of type {unknown[0]}")
    return program


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _value(aval: Any, constant: Any = None) -> Value:
    """A Threefry key is one 64-bit number, so that arrays of keys need no operations of their own."""
    dtype = np.dtype(np.uint64) if str(aval.dtype) == "key<fry>" else aval.dtype
    if constant is not None and _is_supported(dtype):
        bits = np.array(jax.random.key_data(constant)).view(dtype) if is_key(aval) else constant
        constant = np.asarray(bits, dtype).reshape(aval.shape)
    return Value(tuple(map(int, aval.shape)), dtype, constant if _is_supported(dtype) else None)


def _is_supported(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


class _Reader:
    def __init__(self, opaque_derivatives: bool = False) -> None:
        self._opaque, self._steps = opaque_derivatives, list[Step]()
        self._known: dict[Any, Any] = {}

    def program(
        self, jaxpr: Any, wanted: Sequence[int] | None = None, given: Sequence[Value] = ()
    ) -> Program:
        """The jaxpr as a program of its own. It may take the `wanted` ones of more inputs, like `given`."""
        reader, like = _Reader(self._opaque), given or [_value(v.aval) for v in _open(jaxpr).invars]
        inputs = [Value(value.shape, value.dtype) for value in like]
        outputs = reader._inline(jaxpr, inputs if wanted is None else [inputs[k] for k in wanted])
        return Program(inputs, _fused(_needed(reader._steps, outputs), outputs), outputs)

    def _inline(self, closed: Any, inputs: Sequence[Value], line: Any = None) -> list[Value]:
        jaxpr = _open(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {
            v: self._constant(v.aval, c) for v, c in zip(jaxpr.constvars, getattr(closed, "consts", ()))
        }

        def lookup(v: Any) -> Value:
            return self._constant(v.aval, v.val) if isinstance(v, core.Literal) else values[v]

        for equation in jaxpr.eqns:
            operands, outputs = list(map(lookup, equation.invars)), [_value(v.aval) for v in equation.outvars]
            try:
                outputs = self._equation(equation, operands, outputs, line)
            except Unsupported as reason:  # It matters only if the result is needed.
                self._steps.append(Step("", operands, outputs, {"reason": reason, "line": line or equation}))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(lookup, jaxpr.outvars))

    def _constant(self, aval: Any, constant: Any) -> Value:
        with jax.ensure_compile_time_eval():
            value = _value(aval, constant)
        is_scalar = value.constant is not None and not value.shape
        return self._known.setdefault((value.dtype, value.constant.tobytes()), value) if is_scalar else value  # type: ignore[union-attr]

    def _equation(self, equation: Any, inputs: list[Value], outputs: list[Value], line: Any) -> list[Value]:
        name, given = equation.primitive.name.replace("-", "_"), equation.params
        if name in _IDENTITIES:
            return inputs
        if name in _CUSTOM and self._opaque:
            return self._step(Step(name, inputs, outputs, {}))
        if name in _CALLS:  # JAX traces a jitted function once, so the lines inside may be another caller's.
            return self._inline(
                given.get("jaxpr") or given["call_jaxpr"], inputs, line or name == "jit" and equation
            )
        if name == "call_hi_primitive":  # JAX's own way to write one operation in terms of others.
            expand = functools.partial(equation.primitive.to_lojax, **given)
            with equation.ctx.manager:
                return self._inline(
                    jax.make_jaxpr(expand)(*(v.aval for v in equation.invars)), inputs, line or equation
                )
        if name == "cond" and inputs[0].constant is not None:
            return self._inline(given["branches"][int(inputs[0].constant)], inputs[1:], line)
        if unknown := [v.dtype for v in (*inputs, *outputs) if not _is_supported(v.dtype)]:
            raise Unsupported(f"{name} on {unknown[0]}")
        if name in ("scan", "while", "cond"):
            return self._step(Step(name, inputs, outputs, self._bodies(name, given, inputs, outputs)))
        if name in ("random_bits", "random_split"):
            with equation.ctx.manager:
                if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
                    raise Unsupported(f"{name} without jax_threefry_partitionable")
        if name == "bitcast_convert_type" and inputs[0].shape != outputs[0].shape:
            raise Unsupported(f"{name} to another width")
        params = {k: v for k, v in given.items() if v is not None and k not in _IGNORED}
        return self._operation(Step(name, inputs, outputs, params), line or equation)

    def _operation(self, step: Step, line: Any) -> list[Value]:
        name, inputs, outputs, params = step
        function = EXPANSIONS.get(name) or FORMULAS.get(name) or RULES.get(name)
        if not function or (unknown := params.keys() - _parameters(function)):
            raise Unsupported(name + (f" with {', '.join(unknown)}" if function else ""))
        if name in EXPANSIONS:
            results = self._inline(
                _traced(function, [(v.shape, v.dtype) for v in inputs], params), inputs, line
            )
            assert [(v.shape, v.dtype) for v in results] == [(v.shape, v.dtype) for v in outputs], name
            return results
        if name in FORMULAS and not arithmetic.is_instruction(name, inputs[0].dtype):
            body = _formula(name, tuple(v.dtype for v in inputs), *params.items())
            return self._step(Step("formula", inputs, outputs, {"body": body}))
        if "update_jaxpr" in params:
            params["update_jaxpr"] = update = self.program(params["update_jaxpr"])
            if any(s.name not in arithmetic.NAMES or s.outputs[0].shape for s in update.steps):
                raise Unsupported(f"{name} with an update that is not elementwise")
        return self._step(step)

    def _step(self, step: Step) -> list[Value]:
        """The step's outputs, or those of an equal one before it."""
        key = (step.name, *step.inputs, *((v.shape, v.dtype) for v in step.outputs), repr(step.params))
        if key not in self._known:
            self._known[key] = step.outputs
            self._steps.append(step)
        return self._known[key]

    def _bodies(self, name: str, given: Any, inputs: list[Value], outputs: list[Value]) -> dict[str, Any]:
        if name == "cond":
            return {"branches": [self.program(branch) for branch in given["branches"]]}
        if name == "while":  # The test and the body have constants of their own. Here both get all.
            split, fixed = given["cond_nconsts"], len(inputs) - len(outputs)
            test = self.program(given["cond_jaxpr"], [*range(split), *range(fixed, len(inputs))], inputs)
            body = self.program(given["body_jaxpr"], range(split, len(inputs)), inputs)
            return {"test": test, "body": body, "fixed": fixed, "carried": len(outputs)}
        body = self.program(given["jaxpr"])  # Scanned arrays have one more axis outside than inside.
        carried = sum(a.shape == b.shape for a, b in zip(outputs, body.outputs))
        fixed = sum(a.shape == b.shape for a, b in zip(inputs, body.inputs)) - carried
        return {"body": body, "fixed": fixed, "carried": carried} | {
            k: given[k] for k in ("length", "reverse")
        }


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


@functools.cache
def _parameters(function: Callable[..., Any]) -> set[str]:
    return {p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}


def _traced(function: Callable[..., Any], types: Sequence[Any], params: dict[str, Any]) -> Any:
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(lambda *a: function(*a, **params))(*(jax.ShapeDtypeStruct(*t) for t in types))


@functools.lru_cache(256)
def _formula(name: str, dtypes: tuple[np.dtype, ...], *params: tuple[str, Any]) -> Program:
    return read(_traced(FORMULAS[name], [((), dtype) for dtype in dtypes], dict(params)))


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.outputs):
            if not step.name:
                raise _located(**step.params)
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _located(reason: Unsupported, line: Any) -> Unsupported:
    frames = line.source_info.traceback.frames if line.source_info.traceback else []
    frame = next((f for f in frames if not f.file_name.startswith(_LIBRARIES)), None)
    return (
        Unsupported(*reason.args, *[f"at {frame.file_name}:{frame.line_num}"][: 2 - len(reason.args)])
        if frame
        else reason
    )


def _fused(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """With products joined to their sums. Left to LLVM, an array computed twice might be rounded two ways."""
    uses = Counter([*outputs, *(value for step in steps for value in step.inputs)])
    products = {s.outputs[0]: s.inputs for s in steps if s.name == "mul" and uses[s.outputs[0]] == 1}
    fused = []
    for step in steps:
        out = step.outputs[0]
        sides = [k for k, v in enumerate(step.inputs) if v in products and v.shape == out.shape]
        if step.name in ("add", "add_any", "sub") and out.dtype.kind == "f" and sides:
            operands = [*products[step.inputs[sides[-1]]], step.inputs[1 - sides[-1]]]
            name = ("multiply_subtract", "subtract_multiply")[sides[-1]] if step.name == "sub" else "fmuladd"
            step = Step(name, operands, step.outputs, {})
        fused.append(step)
    return _needed(fused, outputs)
