import gc
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from support.boxed import no_codegen  # noqa: F401
from support.pages import STARTUP

# The tests compile hundreds of tiny kernels, two or more workers at a time. These settings reach
# the processes that tests start too, each of which would spend seconds on a pool and on probes.
_FAST = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
}


def pytest_configure():
    for name, value in _FAST.items():
        os.environ.setdefault(name, value)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STARTUP]))


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")
    parser.addoption("--device", default="cpu", help="for the tests marked gpu; see test_devices")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        left_out = [item for item in items if item.get_closest_marker("thorough")]
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=left_out)


def pytest_collection_finish():
    # Dynamo and peak_memory collect garbage often, and would walk every imported module each time.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def default_device(request):
    device = request.config.getoption("device")
    if device == "cpu" or not (marker := request.node.get_closest_marker("gpu")):
        return
    if device == "simulated" and "real" in marker.kwargs:
        pytest.skip(f"needs {marker.kwargs['real']}")
    # The simulated device's tensors are on the CPU. Any default device changes how Dynamo traces.
    torch.set_default_device("cpu" if device == "simulated" else device)
    request.addfinalizer(lambda: torch.set_default_device(None))


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    """No test sees another's compiles. Graph caches are off, so that passes really run."""
    monkeypatch.delenv("FXGRAFT_OPTIONS", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def graph_caches(fresh_compiler):
    """Turn the FX and AOTAutograd caches on. Put something unique in the key to start cold."""
    with (
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        yield


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on sys.path, and a way to install a plugin there by entry point."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    yield Site(folder)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(folder)):
            del sys.modules[name]


class Site:
    def __init__(self, folder):
        self.folder = folder

    def install(self, name, source, distribution=None, group="fxgraft"):
        """Install ``source`` as the package ``plugin_<distribution>``, and return its folder."""
        distribution = distribution or name
        package = self.folder / f"plugin_{distribution}"
        package.mkdir()
        (package / "__init__.py").write_text(textwrap.dedent(source))
        info = self.folder / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {package.name}\n")
        return package

    def run(self, script, *args, **env):
        """Run a script in a new process that sees this folder, and return what it printed."""
        path = self.folder.parent / "script.py"
        path.write_text(textwrap.dedent(script))
        search = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, str(path), *args],
            env=os.environ | {"PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"} | env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout
