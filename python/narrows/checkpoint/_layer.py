"""The stored tensors of one layer, which a format claims one by one, so that none goes unchecked or unused."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrows._ops.schemes import GROUP_SIZES, SCALE_BLOCK
from narrows._ops.weight import QuantizedWeight, pack_weight
from narrows.checkpoint._entries import FLOATS, Entries, LazyTensor, LazyWeight, some, type_name

ONE_ELEMENT = ((1,), (), (1, 1))
FUSED = "gate_up_proj"
# The types in which E8M0 scales are stored.
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
# The types of codes, and the names of what explains them. A float layer has neither.
CODE_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu)
_QUANTIZATION_PREFIXES = (
    "weight_scale",
    "weight_offset",
    "weight_zero_point",
    "weight_global_scale",
    "weight_packed",
    "qweight",
    "deq_scale",
    "quant_bias",
)
# The scales of a quantized KV cache, or of attention's queries and probabilities, as compressed-tensors names them.
ATTENTION_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale")
ATTENTION_ZERO_POINTS = ("k_zero_point", "v_zero_point", "q_zero_point")
# Their other spellings, after the name of the attention module. The group that matches says which they are.
_ATTENTION_NAME = re.compile(
    r"(.+?)\.(?:(?:(?:[qkv]|qkv)_proj\.)?(kv|[qkv]|prob)_scale"
    r"|([qkv])_proj\.output_scale|(prob)_output_scale|(?:([kv])_cache)\.scale)"
)


class Rule(NamedTuple):
    """What the values of a small tensor must be."""

    holds: Callable[[Tensor], Tensor]
    wording: str


ZERO = Rule(lambda values: values == 0, "all zero, as narrows runs only symmetric quantization here")
FINITE = Rule(torch.isfinite, "finite")
POSITIVE = Rule(lambda values: values.isfinite() & (values > 0), "finite and positive")
POWERS = Rule(lambda values: values.frexp().mantissa == 0.5, "powers of two, as E8M0 scales are")
INT8 = Rule(lambda values: values == values.round().clamp(-128, 127), "an integer from -128 to 127")


class StoredLayer:
    def __init__(self, name: str, tensors: dict[str, LazyTensor], *, stack: str = "") -> None:
        """`tensors` are keyed by the last part of their names. `stack` names the stacked experts that they are from."""
        self.name = name
        self.unclaimed = tensors
        self.stack = stack
        # For `Unapplied`, by full name.
        self.unapplied: dict[str, LazyTensor] = {}
        self._claimed_bytes = 0

    def full_name(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part

    @property
    def half_shapes(self) -> list[tuple[int, ...]]:
        """Those of one scale for the gate and one for the up, if this is a stacked expert that is both."""
        return [(2,), (2, 1)] if self.stack and self.name.endswith(FUSED) else []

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

    def take_exponents(self, part: str, shapes: Sequence[Sequence[int]]) -> LazyTensor:
        """E8M0 scales, which are stored as bytes or else as floats."""
        is_float = part in self.unclaimed and self.unclaimed[part].dtype in FLOATS
        stored = self.take(part, (*EXPONENTS, *FLOATS), shapes, POWERS if is_float else None)
        return stored if is_float else stored.viewed_as(torch.float8_e8m0fnu)

    def skip(self, *parts: str, rule: Rule | None = None) -> None:
        """Claims those of `parts` that are there, whatever their types and shapes."""
        for part in parts:
            if tensor := self.unclaimed.pop(part, None):
                self._check_values(self.full_name(part), tensor, rule)
                self._claimed_bytes += tensor.nbytes

    def skip_zero_point(self) -> None:
        self.skip("weight_zero_point", rule=ZERO)

    def set_aside(self, part: str, *names: str) -> None:
        """Claims a tensor that narrows does not apply, if it is there, and keeps it under its own name or `names`."""
        if tensor := self.unclaimed.pop(part, None):
            self.unapplied |= dict.fromkeys(names or [self.full_name(part)], tensor)

    def set_aside_attention_scales(self) -> None:
        for part in list(self.unclaimed):
            if part in ATTENTION_ZERO_POINTS:
                self.set_aside(part)
            elif part == "output_zero_point":
                self.skip(part, rule=ZERO)
            elif part.endswith("scale") and (match := _ATTENTION_NAME.fullmatch(self.full_name(part))):
                kind = match[match.lastindex or 0]
                self.set_aside(part, *(f"{match[1]}.{each}_scale" for each in (kind if kind == "kv" else [kind])))

    def derive_bias(self, stored: LazyTensor, read: Callable[[], Tensor]) -> None:
        """Gives the layer a float32 bias, which counts towards its size in place of the claimed tensor `stored`."""
        self._claimed_bytes -= stored.nbytes
        self.unclaimed["bias"] = LazyTensor(stored.shape, torch.float32, read, stored.remote)

    def take_group_scale(self, part: str, rows: int, columns: int, sizes: Sequence[int] = GROUP_SIZES) -> LazyTensor:
        """The scales of groups that are larger than any of GROUP_SIZES, or between them, are repeated."""
        shapes = [(rows, columns // size) for size in sizes if columns % size == 0]
        if not shapes:
            raise self.refusal(f"its {columns} columns are no multiple of the group size")
        stored = self.take(part, FLOATS, shapes, FINITE)
        stored_size = columns // stored.shape[1]
        size = next(size for size in GROUP_SIZES if stored_size % size == 0)

        def read() -> Tensor:
            return stored.read().repeat_interleave(stored_size // size, 1)

        return LazyTensor((rows, columns // size), stored.dtype, read, stored.remote)

    def weight(
        self,
        scheme: str,
        shape: tuple[int, ...],
        parts: Mapping[str, LazyTensor],
        decode: Callable[..., dict[str, Tensor]] = dict,
        *,
        group_size: int | None = None,
        has_zero_points: bool = False,
        has_group_index: bool = False,
    ) -> LazyWeight:
        """The weight that `pack_weight` makes of `decode(**parts)`, once the parts are on the device."""

        def read(device: torch.device) -> QuantizedWeight:
            tensors = {name: part.read().to(device) for name, part in parts.items()}
            widened = {name: part.float() if part.dtype in FLOATS else part for name, part in tensors.items()}
            try:
                return pack_weight(scheme=scheme, **decode(**widened))
            except ValueError as error:
                raise self.refusal(str(error)) from None

        if "group_scale" in parts:
            group_size = shape[1] // parts["group_scale"].shape[1]
        return LazyWeight(shape, scheme, read, group_size, self._claimed_bytes, has_zero_points, has_group_index)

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
            if tensor.dtype in CODE_TYPES or (part == "weight" and tensor.dtype not in FLOATS):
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


def unit_scale() -> LazyTensor:
    """The `scale` of a weight whose group scales are the only ones."""
    return LazyTensor.of(torch.ones(1, dtype=torch.float32, device="cpu"))


def block_grid(shape: tuple[int, ...], block: Sequence[int] = (SCALE_BLOCK, SCALE_BLOCK)) -> tuple[int, ...]:
    return tuple(-(-size // side) for size, side in zip(shape, block, strict=True))


def by_channel(values: Tensor, scale: Tensor, **others: Tensor) -> dict[str, Tensor]:
    """A `decode` for scales that are stored as a column, or as one element for all rows or for each half of them."""
    return {"values": values, "scale": scale.flatten().repeat_interleave(len(values) // scale.numel()), **others}
