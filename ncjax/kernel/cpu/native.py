"""LLVM: the host's vectors, text to machine code, and machine code into memory."""

import functools

import llvmlite.binding as llvm

from ncjax.kernel.code import Machine

_VECTORS = {"avx512f": Machine(16, 32), "avx": Machine(8, 16, has_slow_masked_stores=True)}


@functools.cache
def _features() -> llvm.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def host() -> Machine:
    """Describe the host's vectors. Any width is correct, since LLVM splits those that are too wide."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):  # On macOS, LLVM lists no features.
        return Machine(4, 32)
    return next((machine for name, machine in _VECTORS.items() if _features().get(name)), Machine(4, 16))


def _target() -> llvm.TargetMachine:
    options = dict(features=_features().flatten(), cpu=llvm.get_host_cpu_name(), opt=2, jit=True)
    return llvm.Target.from_default_triple().create_target_machine(**options)


def compiled(text: str) -> bytes:
    """Compile text to an object file. The text is vectorised and unrolled already.

    These few passes give code as fast as LLVM's usual series does, in a small part of its time.
    """
    with _target() as target, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        with llvm.create_pass_builder(target, tuning) as builder, llvm.ModulePassManager() as passes:
            for name in ("sccp", "sroa", "simplify_cfg"):
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
        return target.emit_object(module)


def loaded(code: bytes) -> llvm.ExecutionEngine:
    """Return an engine that holds the object file in executable memory until it is closed."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
