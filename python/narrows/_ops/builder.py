"""Staging for weights that arrive in pieces."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrows._devices import resolve_device
from narrows._native import integer, integers
from narrows._ops.dispatch import load_time_tensor
from narrows._ops.weight import QuantizedWeight, quantize_weight, stack_experts

_LISTED_PIECES = 8


class WeightBuilder:
    """Quantizes a fused matrix, or experts, from pieces that arrive in any order and on any threads.

    Pieces wait in host memory. A matrix is quantized, and its float pieces freed, as soon as its last one arrives.

    Args:
        scheme: As for `quantize_weight`, like `group_size` and `zero_points`.
        splits: The row count of each part, such as q, k and v.
        in_features: K.
        num_experts: E, or None for one matrix.
        device: Where the weight goes. None means torch's default device.
    """

    def __init__(
        self,
        scheme: str,
        splits: Sequence[int],
        in_features: int,
        *,
        num_experts: int | None = None,
        group_size: int | None = 128,
        zero_points: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        self._splits = integers("splits", splits)
        in_features = integer("in_features", in_features)
        if not self._splits or min(self._splits) < 1:
            raise ValueError(f"WeightBuilder: splits must be one or more positive row counts, got {splits}")
        if in_features < 1:
            raise ValueError(f"WeightBuilder: in_features must be positive, got {in_features}")
        if num_experts is not None and integer("num_experts", num_experts) < 1:
            raise ValueError(f"WeightBuilder: num_experts must be positive or None, got {num_experts}")
        # One row tries the scheme and the group size now, before the caller has read any file.
        row = torch.zeros(1, in_features, dtype=torch.float32, device="cpu")
        quantize_weight(row, scheme, group_size=group_size, zero_points=zero_points)
        self._scheme = scheme
        self._in_features = in_features
        self._experts: Sequence[int | None] = [None] if num_experts is None else range(num_experts)
        self._group_size = group_size
        self._zero_points = zero_points
        self._device = resolve_device(torch.empty(0).device if device is None else device)
        self._lock = threading.Lock()
        self._waiting: dict[int | None, dict[int, Tensor]] = {}
        self._done: dict[int | None, QuantizedWeight] = {}
        self._result: QuantizedWeight | None = None

    def add(self, w: Tensor, part: int = 0, *, expert: int | None = None) -> None:
        """Supplies a copy of the float `[splits[part], in_features]` piece `w`."""
        w = load_time_tensor("w", w)
        # These become keys, and a tensor that holds an index is hashed by its identity.
        part = integer("part", part)
        expert = None if expert is None else integer("expert", expert)
        self._check_piece(w, part, expert)
        piece = w.detach().to("cpu", copy=True)
        # Found later, a bad piece would be blamed on the last one of its matrix, and could not be replaced.
        if not all(extreme.isfinite() for extreme in piece.aminmax()):
            raise ValueError(
                f"WeightBuilder: w for {_piece_name(part, expert)} must be finite, got a NaN or an infinity"
            )
        with self._lock:
            if part in self._present(expert):
                raise ValueError(f"WeightBuilder: {_piece_name(part, expert)} was added twice")
            pieces = self._waiting.setdefault(expert, {})
            pieces[part] = piece
            if len(pieces) < len(self._splits):
                return
        try:
            matrix = torch.cat([pieces[index].to(self._device) for index in range(len(self._splits))])
            weight = quantize_weight(matrix, self._scheme, group_size=self._group_size, zero_points=self._zero_points)
        except BaseException:
            with self._lock:
                del pieces[part]
            raise
        with self._lock:
            self._done[expert] = weight
            del self._waiting[expert]

    def finish(self) -> QuantizedWeight:
        """Returns what `quantize_weight` gives for the parts joined along N and stacked by expert."""
        with self._lock:
            if self._result is None:
                self._check_complete()
                weights = [self._done[expert] for expert in self._experts]
                self._result = weights[0] if None in self._done else stack_experts(weights)
                self._done.clear()
            return self._result

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            if any(len(pieces) == len(self._splits) for pieces in self._waiting.values()):
                raise ValueError("WeightBuilder: it cannot be copied while another thread is still in add()")
            waiting = {expert: dict(pieces) for expert, pieces in self._waiting.items()}
            return vars(self) | {"_lock": None, "_waiting": waiting, "_done": dict(self._done)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _present(self, expert: int | None) -> Sequence[int]:
        if self._result is not None or expert in self._done:
            return range(len(self._splits))
        return list(self._waiting.get(expert, ()))

    def _check_piece(self, w: Tensor, part: int, expert: int | None) -> None:
        if part not in range(len(self._splits)):
            raise ValueError(f"WeightBuilder: part must be 0 to {len(self._splits) - 1}, got {part}")
        if expert not in self._experts:
            wanted = "None" if None in self._experts else f"0 to {len(self._experts) - 1}"
            raise ValueError(f"WeightBuilder: expert must be {wanted}, got {expert}")
        shape = (self._splits[part], self._in_features)
        if w.shape != shape or w.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                f"WeightBuilder: w for {_piece_name(part, expert)} must be float32, bfloat16 or float16 with shape "
                f"{shape}, got {w.dtype} with shape {tuple(w.shape)}"
            )

    def _check_complete(self) -> None:
        missing = [
            _piece_name(part, expert)
            for expert in self._experts
            for part in range(len(self._splits))
            if part not in self._present(expert)
        ]
        if missing:
            more = f" and {len(missing) - _LISTED_PIECES} more" if len(missing) > _LISTED_PIECES else ""
            raise ValueError(f"WeightBuilder: missing {', '.join(missing[:_LISTED_PIECES])}{more}")
        if self._waiting:
            raise ValueError("WeightBuilder: finish() was called while another thread is still in add()")


def _piece_name(part: int, expert: int | None) -> str:
    return f"part {part}" if expert is None else f"part {part} of expert {expert}"
