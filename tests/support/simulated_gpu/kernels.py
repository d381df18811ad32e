"""Inductor's Triton kernels without a GPU: interpreted, skipped, or built for sm_90."""

import hashlib
import importlib.util
import re

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

launched = []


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
            self._tuner().run(*args, stream=0, **kwargs)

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

    functions = {
        name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh")
    }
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

    reduce, patch = interpreter.ReduceOps.apply_impl, interpreter._patch_lang_tensor
    whole = {triton_helpers.maximum: np.max, triton_helpers.minimum: np.min}

    def reduce_quickly(self, inputs):  # else Inductor's max and min go element by element
        if self.combine_fn not in whole:
            return reduce(self, inputs)
        data = inputs[0].handle.data
        result = whole[self.combine_fn](data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, inputs[0].dtype)

    def patch_tensor(tensor, *scope):  # Triton 3.6 calls int() on a vector, which numpy refuses
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter.ReduceOps.apply_impl = reduce_quickly
    interpreter._patch_lang_tensor = patch_tensor
