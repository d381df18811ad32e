"""The private names of torch that the core needs outside ``inductor`` and ``backend``.

This is the lowest floor: it imports nothing of fxgraft, so that every other floor may import it.
``import fxgraft`` loads it, so what would load Inductor or Dynamo is imported inside a function.
"""
