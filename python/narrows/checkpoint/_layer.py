"""The stored tensors of one layer, which a format claims one by one, so that none goes unchecked or unused."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrows._ops.weight import GROUP_SIZES, SCALE_BLOCK, QuantizedWeight, pack_weight
from narrows.checkpoint._entries import FLOATS, Entries, LazyTensor, LazyWeight, some, type_name

ONE_ELEMENT = ((1,), (), (1, 1))
# The types of codes, and the names of what explains them. A float layer has neither.
_CODE_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu)
_QUANTIZATION_PREFIXES = ("weight_scale", "weight_offset", "weight_zero_point", "deq_scale", "quant_bias")


class Rule(NamedTuple):
    """What the values of a small tensor must be."""

    holds: Callable[[Tensor], Tensor]
    wording: str


ZERO = Rule(lambda values: values == 0, "all zero, as narrows runs only symmetric quantization here")
FINITE = Rule(torch.isfinite, "finite")
POSITIVE = Rule(lambda values: values.isfinite() & (values > 0), "finite and positive")
INT8 = Rule(lambda values: values == values.round().clamp(-128, 127), "an integer from -128 to 127")


class StoredLayer:
    def __init__(self, name: str, tensors: dict[str, LazyTensor]) -> None:
        """`tensors` are keyed by the last part of their names."""
        self.name = name
        self.unclaimed = tensors
        # The full names of tensors for options that narrows does not apply.
        self.unapplied: list[str] = []
        self._claimed_bytes = 0

    def full_name(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot load {self.name}: {reason}")

    def take(
        self, part: str, dtypes: Collection[torch.dtype], shapes: Sequence[Sequence[int]] = (), rule: Rule | None = None
    ) -> LazyTensor:
        """Claims a tensor that must have one of `dtypes` and one of `shapes`; or with no `shapes`, two axes."""
        name = self.full_name(part)
        if part not in self.unclaimed:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor = self.unclaimed.pop(part)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has the type {type_name(tensor.dtype)}, not {type_name(next(iter(dtypes)))}")
        if tensor.shape not in shapes if shapes else len(tensor.shape) != 2 or 0 in tensor.shape:
            raise ValueError(f"{name} has shape {tensor.shape}, not {shapes[0] if shapes else 'that of a matrix'}")
        self._check_values(name, tensor, rule)
        self._claimed_bytes += tensor.nbytes
        return tensor

    def skip(self, *parts: str, rule: Rule | None = None) -> None:
        """Claims those of `parts` that are there, whatever their types and shapes."""
        for part in parts:
            if tensor := self.unclaimed.pop(part, None):
                self._check_values(self.full_name(part), tensor, rule)
                self._claimed_bytes += tensor.nbytes

    def skip_with_warning(self, *parts: str) -> None:
        self.unapplied += [self.full_name(part) for part in parts if self.unclaimed.pop(part, None)]

    def derive_bias(self, stored: LazyTensor, read: Callable[[], Tensor]) -> None:
        """Gives the layer a float32 bias, which counts towards its size in place of the claimed tensor `stored`."""
        self._claimed_bytes -= stored.nbytes
        self.unclaimed["bias"] = LazyTensor(stored.shape, torch.float32, read, stored.remote)

    def take_group_scale(self, part: str, rows: int, columns: int, sizes: Sequence[int] = GROUP_SIZES) -> LazyTensor:
        shapes = [(rows, columns // size) for size in sizes if columns % size == 0]
        if not shapes:
            raise self.refusal(f"its {columns} columns are no multiple of the group size")
        return self.take(part, FLOATS, shapes, FINITE)

    def weight(
        self,
        scheme: str,
        shape: tuple[int, ...],
        parts: Mapping[str, LazyTensor],
        decode: Callable[..., dict[str, Tensor]] = dict,
    ) -> LazyWeight:
        """The weight that `pack_weight` makes of `decode(**parts)`, once the parts are on the device."""

        def read(device: torch.device) -> QuantizedWeight:
            tensors = {name: part.read().to(device) for name, part in parts.items()}
            widened = {name: part.float() if part.dtype in FLOATS else part for name, part in tensors.items()}
            try:
                return pack_weight(scheme=scheme, **decode(**widened))
            except ValueError as error:
                raise self.refusal(str(error)) from None

        group_size = shape[1] // parts["group_scale"].shape[1] if "group_scale" in parts else None
        return LazyWeight(shape, scheme, read, group_size, self._claimed_bytes)

    def entries(self, weight: LazyWeight | None) -> Entries:
        """Given what the format made of the layer, with None for a float one. Refuses what nothing explains."""
        if weight is None:
            self._check_float()
            return {self.full_name(part): tensor for part, tensor in self.unclaimed.items()}
        entries: Entries = {self.full_name("weight"): weight}
        if "bias" in self.unclaimed:
            entries[self.full_name("bias")] = self.take("bias", FLOATS, [weight.shape[:1]])
        if self.unclaimed:
            names = some(map(self.full_name, self.unclaimed))
            raise ValueError(f"the checkpoint holds {names}, which a {weight.scheme} layer does not use")
        return entries

    def _check_float(self) -> None:
        for part, tensor in sorted(self.unclaimed.items()):
            name = self.full_name(part)
            if tensor.dtype in _CODE_TYPES or (part == "weight" and tensor.dtype not in FLOATS):
                raise ValueError(
                    f"{name} has the type {type_name(tensor.dtype)}, but the checkpoint does not describe it as "
                    "the weight of a quantized layer"
                )
            if part.startswith(_QUANTIZATION_PREFIXES):
                raise ValueError(f"the checkpoint holds {name}, but no quantized {self.full_name('weight')}")

    @staticmethod
    def _check_values(name: str, tensor: LazyTensor, rule: Rule | None) -> None:
        if rule is not None and not tensor.remote and not rule.holds(tensor.read().float()).all():
            raise ValueError(f"{name} must be {rule.wording}")


def block_grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // SCALE_BLOCK) for size in shape)


def by_channel(values: Tensor, scale: Tensor, **others: Tensor) -> dict[str, Tensor]:
    """A `decode` for scales that are stored as a column, or as one element for all rows."""
    return {"values": values, "scale": scale.flatten().expand(len(values)), **others}
