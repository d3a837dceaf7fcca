"""`load`: a model file back into a model."""

from __future__ import annotations

import os
from typing import Any

from gpunn import public
from gpunn.network import Network
from gpunn.storage import files


def load(path: files.PathLike) -> Any:
    """The model that `save` or a checkpoint wrote. No code in the file is run.

    One that was fitted with a device or engine that this process lacks gets "auto" in its place.
    """
    try:
        encoded = files.read(path)
        kind = encoded["kind"]
        cls = Network if kind == "Network" else public.find(kind) if kind in public.MODULES else None
        if cls is None or not hasattr(cls, "_decode"):
            raise ValueError(
                f"{os.fspath(path)!r} holds a {kind!r}, which this gpunn does not have. Upgrade gpunn."
            )
        model = cls._decode(encoded)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} does not hold a model as gpunn writes one: {error!r}."
        ) from error
    if "checkpoint_interval" in encoded:
        model._checkpoint = os.path.abspath(path), encoded["checkpoint_interval"]
    return model
