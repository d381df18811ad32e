"""What eager code may do with a loss, now that it comes out of a compiled record."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.lazy import loss_of, same_as_plain

pytestmark = pytest.mark.usefixtures("no_codegen")


def once(z, y, x, w):
    loss_of(z, y).backward()


def retained(z, y, x, w):
    loss = loss_of(z, y)
    loss.backward(retain_graph=True)
    loss.backward()


def listed_in_a_tensor(z, y, x, w):
    loss = loss_of(z, y)
    logged = torch.tensor([z.detach().max(), loss.detach()])
    loss.backward()
    return logged


def hooked(z, y, x, w):
    loss = loss_of(z, y)
    loss.register_hook(lambda gradient: 2 * gradient)
    (loss + z.logsumexp(-1).mean()).backward()


def checkpointed(z, y, x, w):
    checkpoint(loss_of, z, y, use_reentrant=False).backward()


@pytest.mark.parametrize("use", [retained, listed_in_a_tensor, hooked, checkpointed])
def test_it_works_after_a_plain_step_and_stores_no_logits(use):
    assert same_as_plain(once, compiled=True) == same_as_plain(use, compiled=True) == []
