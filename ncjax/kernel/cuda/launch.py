"""From a kernel's LLVM text to PTX, and the call that has XLA launch it."""

import functools
import hashlib
from collections.abc import Sequence

import jax
import llvmlite.binding as llvm
import numpy as np

from ncjax.kernel.cuda.builder import WARP
from ncjax.kernel.cuda.entry import Kernel

_OLDEST_GPU = "sm_75"
"""The driver compiles PTX for this generation or any later one."""
_PASSES = ("sccp", "sroa", "simplify_cfg", "loop_unroll", "instruction_combine", "sroa", "simplify_cfg")


def call(
    kernel: Kernel, results: Sequence[jax.ShapeDtypeStruct], operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """XLA has a custom call for PTX, which passes the pointers of the operands and then of the results."""
    name = f"ncjax_{hashlib.sha256(kernel.text.encode()).hexdigest()[:16]}"
    sizes = dict(
        grid_x=kernel.warps, grid_y=1, grid_z=1, block_x=WARP, block_y=1, block_z=1, shared_mem_bytes=0
    )
    memory = jax.ShapeDtypeStruct((max(kernel.global_bytes, 1),), np.uint8)
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", [memory, *results])(
        *operands,
        *(np.ravel(table).view(np.uint8) for table in kernel.tables),
        name=name,
        kernel_type="ptx",
        kernel_data=ptx(kernel.text.replace("@kernel(", f"@{name}(")),
        **{key: np.int32(size) for key, size in sizes.items()},
    )[1:]


@functools.lru_cache(16)
def ptx(text: str) -> str:
    """Compile a kernel's text. The driver optimises the result, so a few passes are enough here."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    gpu = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=_OLDEST_GPU, opt=2)
    with gpu, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = gpu.triple, str(gpu.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        with llvm.create_pass_builder(gpu, tuning) as builder, llvm.ModulePassManager() as passes:
            for name in _PASSES:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
        return gpu.emit_assembly(module)
