"""Attaches to ``torch.compile``, and is the only place that assembles a host. It is private."""
