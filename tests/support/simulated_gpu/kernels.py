"""Inductor's Triton kernels without a GPU: interpreted, skipped, or built for sm_90."""

import hashlib
import importlib.util
import re
import types

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

launched = []
_BLOCK_ELEMENTS, _SMALL_KERNEL = 1 << 17, 1 << 10


class Kernel:
    def __init__(self, name, source, folder, interprets):
        self.name, self.source, self._interprets, self._loaded = name, source, interprets, None
        self._path = folder / f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"

    def run(self, *args, stream=None, **kwargs):
        launched.append(self)
        if self._interprets:
            aligned = self._tuner().triton_meta["configs"][0]
            for position, arg in enumerate(args):
                if torch.is_tensor(arg) and (position,) in aligned:
                    assert arg.data_ptr() % 16 == 0, f"{self.name} got a misaligned tensor"
            self._enlarge_blocks(dict(zip(self._tuner().fn.arg_names, args)))
            self._tuner().run(*args, stream=0, **kwargs)

    def _enlarge_blocks(self, arguments):
        """The interpreter's time goes by the number of blocks, and hardly by their size.

        A small kernel keeps Inductor's blocks, so that a race between them still shows.
        """
        blocks = self._tuner().configs[0].kwargs
        elements = arguments.get("xnumel", 1) * arguments.get("r0_numel", 1)
        if elements < _SMALL_KERNEL or not blocks.keys() <= {"XBLOCK", "R0_BLOCK"}:
            return
        room = _BLOCK_ELEMENTS
        for prefix, name in (("r0_", "R0_BLOCK"), ("x", "XBLOCK")):
            if not (count := arguments.get(f"{prefix}numel")):
                continue
            if name not in blocks:  # the kernel fixes it
                room //= triton.next_power_of_2(count)
                continue
            is_masked = f"{prefix}mask = {prefix}index <" in self.source
            largest = triton.next_power_of_2(count) if is_masked else count & -count
            blocks[name] = max(1, min(largest, room))
            room //= blocks[name]

    def accesses_on_sm90(self):
        """Builds it as Inductor would, and lists its loads and stores, like "ld.global.v4.b32"."""
        tuner = self._tuner()
        config = tuner.configs[0]
        meta = tuner._create_compile_meta(config)
        source = triton.compiler.ASTSource(
            tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]
        )
        options = tuner._create_compile_options(config, meta)
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        assert built.asm["cubin"]
        found = re.findall(r"(?:ld|st)\.global[\w.:]*", built.asm["ptx"])
        return sorted({re.sub(r"\.L[12]::\w+", "", access) for access in found})

    def _tuner(self):
        if self._loaded is None:
            self._path.write_text(self.source)
            spec = importlib.util.spec_from_file_location(self._path.stem, self._path)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            self._loaded = getattr(module, self.name)
        return self._loaded


def install(folder, interprets):
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.triton = lambda _, name, source, **how: Kernel(name, source, folder, interprets)
    if interprets:
        np.seterr(all="ignore")
        _supply_libdevice()
        _mend_the_interpreter()


def _supply_libdevice():
    from torch._inductor.runtime.triton_compat import libdevice

    def lifted(function):
        def call(x, *more):
            arrays = [m.handle.data if isinstance(m, tl.tensor) else m for m in (x, *more)]
            result = function(*arrays).astype(x.handle.data.dtype)
            return tl.tensor(interpreter.TensorHandle(result, x.dtype.scalar), x.type)

        return call

    names = "ceil cos exp exp2 expm1 fmod log log1p log2 sin sqrt tan tanh trunc"
    functions = {name: getattr(np, name) for name in names.split()}
    functions |= {
        "pow": np.power,
        "floor": np.floor,
        "nearbyint": np.rint,
        "rsqrt": lambda x: 1 / np.sqrt(x),
    }
    functions["erf"] = lambda x: torch.tensor(x).erf().numpy()
    for name, function in functions.items():
        setattr(libdevice, name, lifted(function))
    libdevice.isnan = lambda x: x != x
    libdevice.isinf = lambda x: tl.abs(x) == float("inf")


def _mend_the_interpreter():
    from torch._inductor.runtime import triton_helpers

    whole = {triton_helpers.maximum: np.max, triton_helpers.minimum: np.min}
    patch, patch_language, patched = interpreter._patch_lang_tensor, interpreter._patch_lang, set()
    convert = interpreter._convert_float

    def reduce_by_halves(self, inputs):  # else Inductor's max and argmax go element by element
        axis = self.axis or 0
        arrays = [x.handle.data.ravel() if self.axis is None else x.handle.data for x in inputs]
        if self.combine_fn in whole:
            arrays = [whole[self.combine_fn](arrays[0], axis, keepdims=True)]
        while arrays[0].shape[axis] > 1:
            halves = zip(*(np.split(array, 2, axis) for array in arrays))
            operands = [self.to_tensor(a, x.dtype) for half in halves for a, x in zip(half, inputs)]
            joined = self.combine_fn.fn(*operands)
            arrays = [x.handle.data for x in (joined if isinstance(joined, tuple) else [joined])]
        arrays = arrays if self.keep_dims else [array.squeeze(axis) for array in arrays]
        return [self.to_tensor(array, x.dtype) for array, x in zip(arrays, inputs)]

    def patch_once(function):  # else each call of a helper patches the whole language again
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            patch_language(function)
        return types.SimpleNamespace(restore=lambda: None)

    def convert_bf16(array, source, target, rounding):  # it truncates, where a GPU rounds
        if (source, target) == (tl.bfloat16, tl.float32):
            return array.view(np.uint16).astype(np.uint32) << 16
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(array, source, target, rounding)
        bits = np.ascontiguousarray(array).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)

    def patch_tensor(tensor, *scope):  # Triton 3.6 calls int() on a vector, which numpy refuses
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter.ReduceOps.generic_reduce = reduce_by_halves
    interpreter._patch_lang_tensor = patch_tensor
    interpreter._patch_lang = patch_once
    interpreter._convert_float = convert_bf16
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # The tensors are on the host already, and the step that moves them keeps them alive in a cycle.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda self, *copies: None
