"""Patches torch to compile for CUDA and to run the result on the CPU, and logs what ran."""

import functools
import os
import re
import types

import numpy as np
import torch
import torch.utils._triton
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from support.simulated_gpu import attention, kernels

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
TARGET = GPUTarget("cuda", 90, 32)
H100 = type("Properties", (types.SimpleNamespace,), {})(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)

products = []
"""The operands and the result of each of a loop's matmuls, as (address, shape, strides)."""
realigned = []
"""The shape of each input that Inductor copied because its address was not aligned."""


def install(folder):
    _describe_the_device()
    _trace_tensors_as_cuda()
    _run_wrappers_on_the_cpu()
    interprets = os.environ["TRITON_INTERPRET"] == "1"
    kernels.install(folder, interprets)
    attention.install(interprets)
    _show_cuda_to_fxgraft(interprets)


def around(owner, name):
    """Replace ``owner.name`` by the decorated function, whose first argument is the original."""

    def replace(new):
        old = getattr(owner, name)
        setattr(owner, name, functools.wraps(old)(lambda *a, **k: new(old, *a, **k)))

    return replace


def _describe_the_device():
    torch.cuda.get_device_properties = lambda device=None: H100
    torch.cuda.get_device_capability = lambda device=None: (H100.major, H100.minor)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_rng_state = lambda device=None: torch.default_generator.get_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.default_generator.set_state(state)
    torch.cuda.is_bf16_supported = lambda *args, **kwargs: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch._C._conv_determine_backend_memory_format = _cudnns_layout
    # Inductor imports these by name, so it must not be loaded yet.
    torch.utils._triton.has_triton = lambda *args, **kwargs: True
    torch.utils._triton.triton_backend = lambda: triton.compiler.compiler.make_backend(TARGET)
    torch.utils._triton.triton_hash_with_backend = lambda: "simulated"

    from torch._dynamo import device_interface, utils
    from torch._functorch import config as functorch_config
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers

    device_interface.caching_worker_device_properties["cuda"] = [H100]
    utils.common_constant_types.add(type(H100))
    triton_helpers.set_driver_to_gpu = lambda: None
    config.fx_graph_cache = functorch_config.enable_autograd_cache = False
    config.shape_padding = False  # it times matmuls on the device


def _cudnns_layout(x, weight, backend):
    """A convolution's result has its channels last if an operand has."""
    layouts = map(torch._prims_common.suggest_memory_format, (x, weight))
    return next((f for f in layouts if f != torch.contiguous_format), torch.contiguous_format)


def _trace_tensors_as_cuda():
    from torch._inductor.fx_passes import joint_graph
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter

    is_moving, new = [False], FakeTensor.__new__

    def new_fake(cls, mode, element, device, *args, **kwargs):
        device = CUDA if is_moving[0] and torch.device(device) == CPU else device
        return new(cls, mode, element, device, *args, **kwargs)

    FakeTensor.__new__ = staticmethod(new_fake)

    @around(FakeTensorConverter, "from_real_tensor")
    def from_real_tensor(convert, converter, mode, tensor, *args, **kwargs):
        source = type(kwargs.get("source")).__name__
        is_input = source not in ("NoneType", "FloatTensorSource")
        outer, is_moving[0] = is_moving[0], is_input and not isinstance(tensor, FakeTensor)
        try:
            fake = convert(converter, mode, tensor, *args, **kwargs)
            if is_moving[0] and isinstance(fake, FakeTensor) and fake.is_cpu:
                fake.fake_device = CUDA  # a view is given the real tensor's device afterwards
            return fake
        finally:
            is_moving[0] = outer

    @around(joint_graph.UniformValueConstantFolder, "run")
    def fold_constants(run, folder):  # it makes real tensors of one element
        with _OnCpu():
            return run(folder)


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs or {}))
        return function(*args, **kwargs)


_BACK_TO_THE_CPU = {
    r"from torch._C import _cuda_getCurrentRawStream as (\w+)": r"\1 = lambda index: 0",
    r"guards._empty_strided_cuda": "guards._empty_strided_cpu",
    r"torch\.cuda\._DeviceGuard\(\d\)": "__import__('contextlib').nullcontext()",
    r"torch\.cuda\.set_device\(\d\)": "pass",
    r"device\(type='cuda', index=0\)": "device(type='cpu')",
}


def _run_wrappers_on_the_cpu():
    from torch._inductor import graph, utils

    @around(graph.GraphLowering, "_compile_to_module_lines")
    def load_wrapper(load, lowering, code):
        for pattern, replacement in _BACK_TO_THE_CPU.items():
            code.value = re.sub(pattern, replacement, code.value)
        return load(lowering, code)

    @around(utils, "clone_preserve_strides")
    def realign(clone, tensor):
        realigned.append(list(tensor.shape))
        return clone(tensor)


def _as_cuda(tensor):
    with torch._subclasses.FakeTensorMode():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)


def _show_cuda_to_fxgraft(interprets):
    """A loop plans its buffers and compiles its kernel at run time, from real tensors."""
    from torch._inductor.kernel import mm  # noqa: F401, it defines the kernels that are replaced
    from torch._inductor.select_algorithm import extern_kernels

    from fxgraft.inductor import gradients
    from fxgraft.inductor.kernels import RowKernel
    from fxgraft_chunking.runtime import matmuls
    from fxgraft_chunking.runtime.stages import Stages

    @around(RowKernel, "_compile")
    def compile_kernel(compile_, kernel, blocks, fixed):
        return compile_(kernel, [*map(_as_cuda, blocks)], [*map(_as_cuda, fixed)])

    @around(Stages, "_propagate")
    def propagate(run, stages, inputs):
        return run(stages, {step: _as_cuda(tensor) for step, tensor in inputs.items()})

    def multiply(out, left, right, add):
        products.append([(t.data_ptr(), t.shape, t.stride()) for t in (left, right, out)])
        if interprets:
            _in_numpy(out, left, right, add)

    matmuls.choose_path = lambda out, left, right, exact: multiply
    gradients._zero_pages = gradients._without_storage
    if interprets:  # most CPUs take minutes over a large bf16 matmul
        extern_kernels.mm = lambda left, right, *, out: _in_numpy(out, left, right, False)
    else:
        extern_kernels.mm = extern_kernels.addmm = extern_kernels.bmm = lambda *a, **k: None


def _in_numpy(out, left, right, add):
    """A GPU's matmul has no temporaries, and ``peak_memory`` does not see NumPy's."""

    def as_fp32(tensor):
        return torch.from_numpy(np.empty(tensor.shape, np.float32)).copy_(tensor)

    out.copy_(as_fp32(out).addmm_(as_fp32(left), as_fp32(right), beta=int(add)))


def clear_logs():
    for log in (products, realigned, kernels.launched):
        log.clear()
