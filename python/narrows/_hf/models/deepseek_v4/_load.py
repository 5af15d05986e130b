"""Loads a checkpoint in DeepSeek's own layout, a layer at a time. This is the module that `own_loader` returns."""

import contextlib
import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from narrows._devices import resolve_device
from narrows._hf.loading._config import read_generation_config, refuse_adapter
from narrows._hf.loading._placement import Placement, Sizes, host_memory, packed_bytes
from narrows._hf.models.deepseek_v4._architecture import V41, Architecture, parse_architecture, text_settings
from narrows._hf.models.deepseek_v4._engram import bucket_sizes
from narrows._hf.models.deepseek_v4._layout import Kind, Table, expert_names, table_name
from narrows._hf.models.deepseek_v4._model import DeepseekV4ForCausalLM, DeepseekV4TextConfig, check_dtype, make_config
from narrows._hf.models.deepseek_v4._stored import StoredModel, table_scales
from narrows._hf.models.deepseek_v4._token_map import read_token_map
from narrows._ops.weight import QuantizedWeight, join_rows, stack_experts
from narrows.checkpoint._entries import Entries, LazyTensor, LazyWeight
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._read import Checkpoint, raise_first
from narrows.nn._experts import Experts

# The most of the available host memory that one Engram table may take.
_TABLE_SHARE = 0.5


def read_config(checkpoint: Checkpoint) -> DeepseekV4TextConfig:
    _architecture(checkpoint)
    with _blaming_config(checkpoint):
        return make_config(text_settings(checkpoint.config))


def examine(checkpoint: Checkpoint) -> tuple[Entries, list[str]]:
    """The entries, and whatever would stop them from loading. Downloads no weight."""
    architecture = _architecture(checkpoint)
    stored = StoredModel(checkpoint, architecture, checkpoint.stored_tensors(download=False))
    try:
        read_config(checkpoint)
        read_generation_config(checkpoint)
        _token_map(checkpoint, architecture)
    except ValueError as error:
        return stored.entries, [str(error), *stored.problems]
    return stored.entries, stored.problems


def load(
    checkpoint: Checkpoint,
    device: torch.device | None,
    device_map: object,
    dtype: torch.dtype | None,
    max_gpu_memory: int | None,
) -> DeepseekV4ForCausalLM:
    """`device` is None if there is a `device_map`. Of those, "auto" alone asks for nothing that cannot be done."""
    name = checkpoint.files.name
    check_dtype(dtype)
    if device_map not in (None, "auto"):
        raise ValueError(
            f"{name} runs on one device, with host memory beside a GPU, so give a device and no device_map"
        )
    device = resolve_device(device)
    architecture, config = _architecture(checkpoint), read_config(checkpoint)
    generation_config, token_map = read_generation_config(checkpoint), _token_map(checkpoint, architecture)
    # The headers show whether it fits, before any weight is downloaded.
    stored = StoredModel(checkpoint, architecture, tensors := checkpoint.stored_tensors(download=False))
    raise_first(stored.problems)
    placement = Placement(name, _sizes(stored, architecture), device, max_gpu_memory)
    if any(tensor.remote for tensor in tensors.values()):
        stored = StoredModel(checkpoint, architecture, checkpoint.stored_tensors())
        raise_first(stored.problems)
    weights = _StoredWeights(stored, architecture, token_map, placement, device)
    model = DeepseekV4ForCausalLM(config, architecture, weights)
    model.generation_config = generation_config
    model.name_or_path = model.config.name_or_path = name
    return model


def _architecture(checkpoint: Checkpoint) -> Architecture:
    files, settings = checkpoint.files, text_settings(checkpoint.config)
    refuse_adapter(files)
    if "engram_rotation_config" in settings or (checkpoint.format, settings["model_type"]) == ("msmodelslim", V41):
        raise ValueError(
            f"{files.name} is an msmodelslim copy of DeepSeek V4.1, whose Engram gate needs a rotation of the residual "
            "streams that narrows lacks; use DeepSeek's own checkpoint"
        )
    with _blaming_config(checkpoint):
        architecture = parse_architecture(settings)
        if architecture.engram is not None:
            bucket_sizes(architecture.engram)
    return architecture


@contextlib.contextmanager
def _blaming_config(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"{CONFIG} of {checkpoint.files.name} is not valid: {error}") from error


def _token_map(checkpoint: Checkpoint, architecture: Architecture) -> Tensor | None:
    sizes = architecture.engram
    return None if sizes is None else read_token_map(checkpoint.files, sizes, architecture.vocabulary)


def _sizes(stored: StoredModel, architecture: Architecture) -> Sizes:
    """Engram's tables do not count, since they can stay in their files."""

    def size(name: str) -> int:
        entry, (kind, shape) = stored.entries[name], stored.expected[name]
        if isinstance(entry, LazyWeight) and kind in (Kind.LINEAR, Kind.EXPERT):
            return packed_bytes(entry)
        return math.prod(shape) * kind.dtype.itemsize

    fixed = sum(size(name) for name, (kind, _) in stored.expected.items() if kind not in (Kind.EXPERT, Kind.TABLE))
    experts = [architecture.experts * sum(map(size, expert_names(layer, 0))) for layer in range(architecture.layers)]
    return Sizes(fixed, experts)


class _StoredWeights:
    """The `Weights` of a checkpoint that has no problems."""

    def __init__(
        self,
        stored: StoredModel,
        architecture: Architecture,
        token_map: Tensor | None,
        placement: Placement,
        device: torch.device,
    ) -> None:
        self.device, self._placement = device, placement
        self._entries, self._expected = stored.entries, stored.expected
        self._architecture, self._token_map = architecture, token_map

    def tensor(self, name: str) -> Tensor:
        entry, kind = self._entries[name], self._expected[name].kind
        tensor = entry.read(self.device).dequantize() if isinstance(entry, LazyWeight) else entry.read()
        # The router would pass such an entry over in silence.
        if kind is Kind.EXPERT_IDS and not 0 <= tensor.min() <= tensor.max() < self._architecture.experts:
            raise ValueError(f"{name} must hold experts from 0 to {self._architecture.experts - 1}")
        return tensor.to(self.device, kind.dtype)

    def linear(self, name: str) -> Tensor | QuantizedWeight:
        entry = self._entries[name]
        return entry.read(self.device) if isinstance(entry, LazyWeight) else self.tensor(name)

    def experts(self, layer: int) -> nn.Module:
        def read(name: str) -> QuantizedWeight:
            return cast(LazyWeight, self._entries[name]).read(self.device)

        names = [expert_names(layer, expert) for expert in range(self._architecture.experts)]
        gate_up = stack_experts([join_rows(read(gate), read(up)) for gate, up, _ in names])
        down = stack_experts([read(down) for _, _, down in names])
        experts = Experts(gate_up, down, swiglu_limit=self._architecture.swiglu_limit)
        self._placement.place(experts)
        return experts

    def table(self, layer: int) -> Table:
        """Tables are loaded last, so they get the host memory that the experts leave."""
        name = table_name(layer)
        values, scales = cast(LazyTensor, self._entries[name]), self._entries.get(table_scales(name))
        return Table(_read_or_map(values), _read_or_map(scales) if isinstance(scales, LazyTensor) else None)

    def token_map(self) -> Tensor:
        assert self._token_map is not None
        return self._token_map


def _read_or_map(tensor: LazyTensor) -> Tensor:
    fits = tensor.nbytes <= _TABLE_SHARE * host_memory(with_swap=False)
    return tensor.read() if fits or tensor.memory_map is None else tensor.memory_map()
