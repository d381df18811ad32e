"""A simulated H100: fxgraft's and Inductor's CUDA code paths, on a machine with no GPU.

Real CPU tensors are traced as fake CUDA tensors, so every compiler takes its CUDA branch and
Inductor emits Triton. The generated wrapper is then pointed back at the CPU. With ``interpret``,
the kernels run in Triton's interpreter. Without it, kernels and matmuls are skipped: the numbers
are garbage, and the allocations are real, at any size.

It is no model of speed. Its peaks leave out cuBLAS's workspace and the copies of ``pad_mm``.
It patches torch for good, so ``call`` gives each use a process of its own.
"""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def call(function, *arguments, interpret=False):
    """Run ``"module:function"`` on the simulated device. Arguments and result are JSON values."""
    paths = [HERE.parents[1], *sys.path]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TRITON_INTERPRET": str(int(interpret)),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = [sys.executable, "-m", __name__, folder, function, json.dumps(arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{function} failed on the simulated GPU:\n{done.stderr[-6000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def stub_library():
    """Builds, once for each torch, the library that lets autograd accept fake CUDA tensors."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source = HERE / "cuda_stubs.cpp"
    key = source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)
    library = Path(tempfile.gettempdir(), f"fxgraft-cuda-{hashlib.sha256(key).hexdigest()[:16]}.so")
    if not library.exists():
        own = library.with_suffix(f".{os.getpid()}")
        compile_ = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", source]
        link = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([*compile_, *link, "-o", own], check=True)
        own.rename(library)
    return library
