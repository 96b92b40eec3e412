"""One vector for a record, from its real tokens."""

from __future__ import annotations

import torch
from torch import Tensor


def pool(tokens: Tensor, mode: str, mask: Tensor | None = None) -> Tensor:
    """From [batch, token, width] to float32 [batch, width]. `mask` is false on the padding at the end.

    The modes after "last" are sentence-transformers', under its names.
    """
    real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask.to(tokens.device)
    count, real = real.sum(1, keepdim=True), real[..., None]
    if mode == "cls":
        return tokens[:, 0].to(torch.float32, copy=True)
    if mode in ("last", "lasttoken"):
        return tokens.take_along_dim((count[..., None] - 1).clamp(min=0), dim=1)[:, 0].float()
    if mode == "max":
        return tokens.where(real, -torch.inf).amax(1).float()
    tokens = tokens.where(real, 0)
    if mode == "weightedmean":
        places = torch.arange(1.0, tokens.shape[1] + 1, device=tokens.device)[:, None]
        return (tokens * places).sum(1) / (count * (count + 1) / 2)
    return tokens.sum(1, dtype=torch.float32) / (count if mode == "mean" else count.sqrt())
