"""The built-in answers to ``propagate_chunk`` and ``propagate_scale``, one op at a time."""
