"""Cases of `prepare_indices`, on indices in random order of which half are visible."""

import torch
from torch import Tensor

from narrows._ops.indexer import prepare_indices
from narrows.bench._memory_bound import MemoryBoundCases, Work

_KEYS = 131072
_DROPPED = 2**31 - 1


def _formula(indices: Tensor, positions: Tensor) -> Tensor:
    kept = torch.where((indices >= 0) & (indices <= positions[:, None]), indices, _DROPPED).sort().values
    return torch.where(kept == _DROPPED, -1, kept)


def _work(x: Tensor) -> Work:
    indices = torch.randint(_KEYS, x.shape, dtype=torch.int32, device=x.device)
    return Work(prepare_indices, _formula, [indices, indices.new_full((len(x),), _KEYS // 2)], indices.nbytes)


_TOPK = {"prepare_indices/v41": 512, "prepare_indices/v32": 2048}
CASES = MemoryBoundCases(dict.fromkeys(_TOPK, _work), _TOPK)
