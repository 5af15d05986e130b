"""Hands a quantized checkpoint to a vLLM model as the float checkpoint that it stands for.

So the formats stay in narrows.checkpoint, and what goes where stays in vLLM's models.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from narrows.checkpoint._entries import Entries, LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._files import Files
from narrows.checkpoint._progress import progress
from narrows.checkpoint._read import Checkpoint, raise_first
from narrows.integrations.vllm._source import METHOD, StoredWeight

LOAD_FORMAT = "auto"
# Not every model lists these in its packed_modules_mapping.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# vLLM shows only the loggers below its own.
_logger = init_logger(f"vllm.{METHOD}")


@functools.cache
def install_loader() -> None:
    """A quantization method cannot name its loader, so a process that uses ours puts it in the default one's place."""
    register_model_loader(LOAD_FORMAT)(NarrowsLoader)


def open_checkpoint(model: str, revision: str | None, load_config: Any, *, weights: bool) -> Checkpoint:
    """vLLM does any downloading, so that its options and locks apply."""
    folder = model
    if not Path(model).is_dir():
        for pattern in ("*.json", "*.safetensors") if weights else ("*.json",):
            folder = download_weights_from_hf(
                model, load_config.download_dir, [pattern], revision, ignore_patterns=load_config.ignore_patterns
            )
    return Checkpoint(Files(folder))


def read_entries(model: str, revision: str | None, load_config: Any) -> Entries:
    contents = open_checkpoint(model, revision, load_config, weights=True).contents()
    raise_first(contents.faults.values())
    return contents.entries


def stored_names(module: str, packed_modules: Mapping[str, Sequence[str]]) -> list[str]:
    """A module's own name, then those of the layers that it may be fused from."""
    parent, dot, last = module.rpartition(".")
    return [module, *(parent + dot + part for part in packed_modules.get(last, _FUSED.get(last, ())))]


class NarrowsLoader(DefaultModelLoader):  # type: ignore[misc]
    """Leaves float checkpoints, and the models of other methods, to its base class."""

    enable_weights_track: bool | None

    def create_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        self._quant_config = vllm_config.quant_config
        return super().create_model(vllm_config, *args, **kwargs)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        # vLLM looks for unfilled parameters only in float models, unless it is asked to.
        if model_config.quantization == METHOD and self.enable_weights_track is None:
            self.enable_weights_track = True
        self._float_biases: dict[str, LazyTensor] = {}
        super().load_weights(model, model_config)
        if self._float_biases:
            biases = {self._quant_config.in_model(name): bias for name, bias in self._float_biases.items()}
            _add_biases(model, biases, self._quant_config.packed_modules_mapping)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        place = (model_config.model, model_config.revision, self.load_config)
        if model_config.quantization != METHOD or not open_checkpoint(*place, weights=False).is_quantized:
            yield from super().get_all_weights(model_config, model)
            return
        entries = read_entries(*place)
        biases = {layer_of(n): e for n, e in entries.items() if n.endswith(".bias") and isinstance(e, LazyTensor)}
        dequantized: set[str] = set()
        for name, entry in progress(entries.items(), "Loading weights"):
            if isinstance(entry, LazyWeight):
                layer = layer_of(name)
                yield name, StoredWeight(layer, entry, biases.get(layer), model_config.dtype, dequantized)
            else:
                yield name, entry.read()
        # A weight that stays quantized carries its bias with it.
        self._float_biases = {
            f"{layer}.bias": bias
            for layer, bias in biases.items()
            if layer in dequantized or not isinstance(entries.get(f"{layer}.weight"), LazyWeight)
        }
        if dequantized:
            _logger.warning("This model needs float weights for %s, so narrows dequantized them.", some(dequantized))


def _add_biases(
    model: nn.Module, biases: Mapping[str, LazyTensor], packed_modules: Mapping[str, Sequence[str]]
) -> None:
    """Smoothing gives biases to layers that the architecture builds without, and vLLM drops those in silence."""
    for name, module in model.named_modules():
        if getattr(module, "bias", None) is not None:
            continue
        for key in biases.keys() & {f"{layer}.bias" for layer in stored_names(name, packed_modules)}:
            if not (bias := biases[key].read()).any():
                continue
            if not isinstance(module, RMSNorm | GemmaRMSNorm) or bias.shape != module.weight.shape:
                raise ValueError(f"the checkpoint holds {key}, for which vLLM's {type(module).__name__} has no place")
            module.bias = nn.Parameter(bias.to(module.weight.device), requires_grad=False)
            module.register_forward_hook(_add_bias)


def _add_bias(norm: Any, _inputs: object, output: Any) -> Any:
    """A norm that is given a residual also returns the sum that it normalized."""
    if isinstance(output, tuple):
        return _add_bias(norm, _inputs, output[0]), *output[1:]
    return (output + norm.bias).to(output.dtype)
