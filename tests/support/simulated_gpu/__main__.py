"""The process that ``call`` starts."""

import ctypes
import json
import pkgutil
import sys
from pathlib import Path

from support.simulated_gpu import stub_library

folder, function, arguments = sys.argv[1:]
stubs = ctypes.CDLL(str(stub_library()))  # its hooks must be registered before torch looks for any

from support.simulated_gpu import device  # noqa: E402

stubs.install()
device.install(Path(folder))
result = pkgutil.resolve_name(function)(*json.loads(arguments))
Path(folder, "result.json").write_text(json.dumps(result))
