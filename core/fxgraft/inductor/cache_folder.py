"""Explains a compile that fails because Inductor cannot write to its cache folder."""

from __future__ import annotations

import errno
import os
from pathlib import Path

_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"  # Inductor sets it to its default, if the user has not


def cache_folder_advice(error: BaseException) -> str | None:
    cause = getattr(error, "inner_exception", error)
    folder = os.environ.get(_VARIABLE)
    if not (folder and isinstance(cause, OSError) and cause.errno in _CANNOT_WRITE):
        return None
    if not Path(os.path.abspath(str(cause.filename))).is_relative_to(os.path.abspath(folder)):
        return None
    return (
        f"Inductor cannot write to its cache folder {folder}: {cause.strerror}. It needs to even "
        f"when every graph is cached. Set {_VARIABLE} to a folder that you can write to."
    )
