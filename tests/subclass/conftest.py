import sys

import pytest
import torch
import torch.distributed as dist

import fxgraft

TORCH_LOOP = "runtime_unwrap_tensor_subclasses"  # what torch 2.11 has for a wrapper


@pytest.fixture
def report():
    with fxgraft.record() as report:
        yield report


@pytest.fixture
def ran():
    """``ran(fn, *args)`` gives the result and the wrappers that ran: "PLUGIN KIND" or "torch"."""

    def call(fn, *args):
        seen = set()

        def watch(frame, event, _):
            name = frame.f_code.co_filename
            if name.startswith("<fxgraft"):
                seen.add(" ".join(name.split()[1:-1]))
            elif "subclass" in name.partition(":codegen(")[2] or frame.f_code.co_name == TORCH_LOOP:
                seen.add("torch")

        sys.setprofile(watch)
        try:
            return fn(*args), seen
        finally:
            sys.setprofile(None)

    return call


@pytest.fixture
def mesh():
    """This process as rank 0 of two. Collectives are faked, and open no connection."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.compiler.reset()
    dist.destroy_process_group()
