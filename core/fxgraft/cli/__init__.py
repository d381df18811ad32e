"""The ``fxgraft`` command."""
