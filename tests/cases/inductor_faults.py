"""A custom op for the programs that Inductor gets wrong."""

import torch


@torch.library.custom_op("faults::shift_into", mutates_args=("out",))
def shift_into(source: torch.Tensor, out: torch.Tensor) -> None:
    """Row by row, so it is wrong if the two share their memory."""
    for row in range(1, len(out)):
        out[row] = source[row - 1]
