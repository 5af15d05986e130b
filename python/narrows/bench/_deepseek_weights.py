"""Models of DeepSeek V4 and V4.1 with random packed weights, which take seconds to make at any size."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf.loading._placement import Placement, Sizes
from narrows._hf.models.deepseek_v4._architecture import Architecture, parse_architecture
from narrows._hf.models.deepseek_v4._layout import TABLE_GROUP, Kind, Table, expected_tensors, table_name
from narrows._hf.models.deepseek_v4._model import DeepseekV4ForCausalLM, make_config
from narrows._ops.schemes import SCALE_BLOCK
from narrows._ops.weight import QuantizedWeight, pack_weight, stack_experts
from narrows.nn._experts import Experts

_MX_GROUP = 32
_FP8_DEVIATION, _E2M1_DEVIATION = 64, 2.9
_DIFFERENT_TABLE_ROWS = 4096


def random_model(name: str, settings: Mapping[str, Any], device: torch.device, *, offloads: bool) -> Any:
    """`settings` are those of config.json. With `offloads`, experts go where `load_model` would put them.

    The model's `routed_expert` holds the two weights of which every routed expert is a copy.
    """
    architecture = parse_architecture(settings)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        weights = _RandomWeights(name, architecture, device, offloads)
        model: Any = DeepseekV4ForCausalLM(make_config(settings), architecture, weights)
    model.routed_expert = weights.expert
    return model


class _RandomWeights:
    """In the published schemes. Every routed expert is a copy of one, in memory of its own."""

    def __init__(self, name: str, architecture: Architecture, device: torch.device, offloads: bool) -> None:
        self.device, self._architecture, self._expected = device, architecture, expected_tensors(architecture)
        hidden, width = architecture.hidden, architecture.expert_width
        self.expert = self._fp4(2 * width, hidden), self._fp4(hidden, width)
        sizes = {Kind.BFLOAT16: 2, Kind.FLOAT32: 4, Kind.EXPERT_IDS: 4, Kind.LINEAR: 1}
        fixed = sum(sizes.get(kind, 0) * math.prod(shape) for kind, shape in self._expected.values())
        experts = [architecture.experts * sum(weight.nbytes for weight in self.expert)] * architecture.layers
        # Without offloading, the weights may take all that is free.
        self._placement = Placement(name, Sizes(fixed, experts), device, None if offloads else 2**62)
        if self._placement.offloaded and not offloads:
            raise ValueError(f"bench: {name} needs {(fixed + sum(experts)) / 1e9:.0f} GB of free memory on {device}")

    def tensor(self, name: str) -> Tensor:
        kind, shape = self._expected[name]
        if kind is Kind.EXPERT_IDS:
            return torch.rand(shape[0], self._architecture.experts, device=self.device).topk(shape[1]).indices.int()
        tensor = torch.empty(shape, dtype=kind.dtype, device=self.device)
        if name.endswith(("norm.weight", "_scale", "q_weight", "k_weight")):
            return tensor.fill_(1)
        return tensor.normal_(0, 1 if name == "embed.weight" else shape[-1] ** -0.5)

    def linear(self, name: str) -> QuantizedWeight:
        rows, columns = self._expected[name].shape
        values = (torch.randn(rows, columns, device=self.device) * _FP8_DEVIATION).clamp_(-448, 448)
        side = SCALE_BLOCK if self._architecture.is_v4 else _MX_GROUP
        scales = self._powers(math.ceil(rows / side), math.ceil(columns / side), _FP8_DEVIATION * columns**0.5)
        if self._architecture.is_v4:
            return pack_weight(values.to(torch.float8_e4m3fn), scales, "fp8_block")
        return pack_weight(values.to(torch.float8_e4m3fn), scales.new_ones(1), "fp8_block32", group_scale=scales)

    def _fp4(self, rows: int, columns: int) -> QuantizedWeight:
        pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=self.device)
        scales = self._powers(rows, columns // _MX_GROUP, _E2M1_DEVIATION * columns**0.5)
        return pack_weight(pairs, scales.new_ones(1), "mxfp4_fp8", group_scale=scales)

    def _powers(self, rows: int, columns: int, divisor: float) -> Tensor:
        """Powers of two near 1 / `divisor`."""
        exponents = torch.randint(-1, 1, (rows, columns), device=self.device) + 127 - round(math.log2(divisor))
        return exponents.to(torch.uint8).view(torch.float8_e8m0fnu).float()

    def experts(self, layer: int) -> nn.Module:
        gate_up, down = (stack_experts([weight] * self._architecture.experts) for weight in self.expert)
        experts = Experts(gate_up, down, swiglu_limit=self._architecture.swiglu_limit)
        self._placement.place(experts)
        return experts

    def table(self, layer: int) -> Table:
        rows, width = self._expected[table_name(layer)].shape
        block = torch.randn(_DIFFERENT_TABLE_ROWS, width, device="cpu").to(torch.float8_e4m3fn).view(torch.uint8)
        values = block.repeat(math.ceil(rows / len(block)), 1)[:rows].view(torch.float8_e4m3fn)
        return Table(values, torch.full((rows, width // TABLE_GROUP), 127, dtype=torch.uint8, device="cpu"))

    def token_map(self) -> Tensor:
        assert self._architecture.engram is not None
        return torch.arange(self._architecture.vocabulary, device="cpu") % self._architecture.engram.mapped_vocabulary
