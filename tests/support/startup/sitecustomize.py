"""For the processes that tests start: collecting torch's objects would take them seconds."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
