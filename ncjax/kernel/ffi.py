"""The call from XLA into a kernel, by the foreign function interface of `xla/ffi/api/c_api.h`.

A kernel's machine code travels inside the XLA program. It is loaded when XLA instantiates the program, and
released when XLA destroys it, which is never while it runs. `handler.ll` does all that happens in between.
"""

import base64
import ctypes as c
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jax
import numpy as np

from ncjax.kernel import native
from ncjax.kernel.planning import Plan

_TARGET, _INTERNAL_ERROR = "ncjax_kernel", 13
_KERNEL = "@kernel = global {{i64, ptr, i64, i64, i64, i64, i64}} {{i64 0, ptr @run, i64 {}, i64 {}, i64 {}, i64 {}, i64 {}}}"
"""Whether XLA has released it, its function, the blocks, how many a worker takes at once, the workers, and the
bytes before the arenas and in each."""

_lock = threading.Lock()
_handler: list[Any] = []
_kernels: dict[int, Any] = {}
"""The engines that hold kernels, by the address of their `@kernel`."""


def _struct(**fields: Any) -> Any:
    """Each of XLA's begins with its size and a list of extensions."""
    members = {"size": c.c_size_t, "extension": c.c_void_p, **fields}
    return type("Struct", (c.Structure,), {"_fields_": list(members.items())})


_P = c.c_void_p
_List = _struct(count=c.c_int64, types=_P, items=_P)
_Attributes = _struct(count=c.c_int64, types=_P, names=_P, items=c.POINTER(c.POINTER(c.c_size_t)))
_Version = _struct(major=c.c_int, minor=c.c_int)
_FUNCTIONS = (
    "error _ _ _ _ register_type _ set_state get_state _ _ schedule _ create_future finish_future".split()
)  # noqa: SIM905
_Api = _struct(version=_Version, internal=_P, functions=_P * len(_FUNCTIONS))
_Frame = _struct(
    api=c.POINTER(_Api), context=_P, stage=c.c_int, arguments=_List, results=_List, attributes=_Attributes
)
_Metadata = type(
    "Metadata",
    (c.Structure,),
    {
        "_fields_": [
            ("size", c.c_size_t),
            ("version", _Version),
            ("traits", c.c_uint32),
            ("state_type", c.c_int64),
        ]
    },
)
_Handler = c.CFUNCTYPE(_P, _P)


def call(plan: Plan, results: Sequence[jax.ShapeDtypeStruct], operands: Sequence[Any]) -> Sequence[jax.Array]:
    block, operands = (
        plan.block,
        [*operands, *(table.view(np.uint8) for table in map(np.ravel, plan.block.tables))],
    )
    header = 8 * (6 + len(results) + len(operands)) + 64
    chunk = max(1, min(block.count // (16 * plan.workers), int(1e5 / max(block.cycles, 1))))
    code = native.compiled(
        block.text + "\n" + _KERNEL.format(block.count, chunk, plan.workers, header, block.arena)
    )
    with _lock:
        _register()
    job = jax.ShapeDtypeStruct((header + plan.workers * block.arena,), np.uint8)
    return jax.ffi.ffi_call(_TARGET, [job, *results])(*operands, code=base64.b64encode(code).decode())[1:]


def loaded_kernels() -> int:
    """Unload those that XLA has released, and count the rest."""
    with _lock:
        for address in [address for address in _kernels if c.c_int64.from_address(address).value]:
            _kernels.pop(address).close()
        return len(_kernels)


def _register() -> None:
    if not _handler:
        _handler.append(
            native.loaded(native.compiled((resources.files(__package__) / "handler.ll").read_text()))
        )
        _global("prepare").value = c.cast(_prepare, _P).value
        stages = {"instantiate": _prepare, "execute": _Handler(_handler[0].get_function_address("execute"))}
        jax.ffi.register_ffi_target(
            _TARGET, {k: jax.ffi.pycapsule(f) for k, f in stages.items()}, platform="cpu"
        )


def _global(name: str) -> Any:
    return _P.from_address(_handler[0].get_global_value_address(name))


def _ask(frame: Any, function: str, *words: Any) -> int | None:
    """Call one of XLA's functions with a struct of these fields. It returns an error, or `None`."""
    request = (_P * (2 + len(words)))(8 * (2 + len(words)), None, *(c.cast(word, _P) for word in words))
    return _Handler(frame.api.contents.functions[_FUNCTIONS.index(function)])(request)


@_Handler
def _prepare(address: int) -> int | None:
    frame = _Frame.from_address(address)
    try:
        return _describe(frame) if frame.extension else _instantiate(frame)
    except BaseException as error:  # ctypes would print it, and let XLA go on.
        return _ask(frame, "error", f"ncjax could not load a kernel: {error!r}".encode(), _INTERNAL_ERROR)


def _describe(frame: Any) -> int | None:
    """XLA asks once which version of the interface this is written for."""
    metadata = _Metadata.from_address((_P * 4).from_address(frame.extension)[3])
    metadata.version.major, metadata.version.minor = 0, 3
    return None


def _instantiate(frame: Any) -> int | None:
    loaded_kernels()
    state_type = c.addressof(_global("state_type"))
    with _lock:
        if not _global("state_type").value:
            for name in ("get_state", "schedule", "create_future", "finish_future"):
                _global(name).value = frame.api.contents.functions[_FUNCTIONS.index(name)]
            name, about = (
                f"{_TARGET}_state".encode(),
                (_P * 3)(24, None, _handler[0].get_function_address("release")),
            )
            if error := _ask(frame, "register_type", name, len(name), state_type, about):
                return error
        engine = native.loaded(base64.b64decode(c.string_at(*frame.attributes.items[0][:2])))
        _kernels[kernel := engine.get_global_value_address("kernel")] = engine
    return _ask(frame, "set_state", frame.context, 0, state_type, kernel)
