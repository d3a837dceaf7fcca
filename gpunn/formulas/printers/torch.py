"""The primitives as PyTorch's functions, on tensors or on the proxies of `torch.fx`."""

from __future__ import annotations

from typing import Any

import torch

from gpunn.formulas.tracing import COMPARISONS


def apply_primitive(name: str, *args: Any) -> Any:
    match name:
        case "expit":
            return torch.sigmoid(*args)
        case "ndtr":
            return torch.erfc(args[0] * -(0.5**0.5)) * 0.5
        case "where":
            return torch.where(args[0] != 0, *args[1:])
        case "weighted":
            return torch.where(args[1] == 0, 0.0, args[0] * args[1])
    result = getattr(torch, "eq" if name == "equal" else name)(*args)  # the others have NumPy's names
    return result.type_as(args[0]) if name in COMPARISONS else result
