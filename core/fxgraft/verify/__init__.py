"""The ``verify`` option: runs each change against the graph before it."""
