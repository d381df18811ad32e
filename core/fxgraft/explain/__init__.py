"""``fxgraft explain``: what is recorded of a compile, and how it is shown."""
