"""Tells storages apart, including fake ones, which have no address."""

import torch


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata
