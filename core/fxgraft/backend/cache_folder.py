"""Explains a compile that fails because Inductor cannot write to its cache folder."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from fxgraft.inductor.saving import cache_folder

_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def cache_folder_advice(error: BaseException) -> str | None:
    cause = getattr(error, "inner_exception", error)
    if not (isinstance(cause, OSError) and cause.errno in _CANNOT_WRITE):
        return None
    folder = cache_folder()
    if not Path(os.path.abspath(str(cause.filename))).is_relative_to(folder):
        return None
    return (
        f"Inductor cannot write to its cache folder {folder}: {cause.strerror}. It needs to even "
        f"when every graph is cached. Set {_VARIABLE} to a folder that you can write to."
    )
