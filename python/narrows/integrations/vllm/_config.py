"""The quantization method "narrows", which decides for each of vLLM's layers whether it is ours."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from narrows._hf._select import FLOAT_NAMES, column_multiple
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import DYNAMIC_SCHEMES, GROUP_SIZES
from narrows.checkpoint._entries import LazyWeight, layer_of
from narrows.checkpoint._gpt_oss import GptOssReader
from narrows.checkpoint._read import Checkpoint
from narrows.integrations.vllm import _gpt_oss
from narrows.integrations.vllm._compile_key import add_description
from narrows.integrations.vllm._deepseek.family import V32, common_name, family_of
from narrows.integrations.vllm._experts import NarrowsMoEMethod, has_supported_activation, refuse_lora
from narrows.integrations.vllm._fusion import install_fusion
from narrows.integrations.vllm._head import NarrowsHeadMethod
from narrows.integrations.vllm._linear import NarrowsLinearMethod
from narrows.integrations.vllm._loader import (
    DUMMY_FORMAT,
    LOAD_FORMAT,
    install_loader,
    open_checkpoint,
    open_settings,
    stored_names,
    uses_fp8_scales,
)
from narrows.integrations.vllm._source import METHOD, Options
from narrows.integrations.vllm._stream import decode, logger

# In vLLM's models, `gate` is always a router.
_ALWAYS_FLOAT = FLOAT_NAMES | {"gate"}
# What vLLM's models call their vision and audio towers, and the layers that connect them to the text.
_TOWER = re.compile(r"vis(ual|ion)|audio|whisper|projector|connector|resampler|merger|\b(mlp1|vpm|apm)\b")
# By model_type, where a module's prefix in vLLM differs from its name in a checkpoint, and no mapper says so.
_RENAMES = {"minimax_m2": (r"\.block_sparse_moe\.", ".mlp."), "llama4": (r"^model\.", "language_model.model.")}


class NarrowsConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._mappers: list[Any] = []
        self._rename: tuple[str, str] | None = None
        # Of one of DeepSeek's sparse models: its family and its number of layers.
        self._deepseek: tuple[str, int] | None = None
        install_loader()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This is how the config reaches a worker, before the worker chooses its loader."""
        self.__dict__.update(state)
        install_loader()

    @classmethod
    def get_name(cls) -> str:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> NarrowsConfig:
        """The checkpoint's reader finds the settings by itself, wherever its format keeps them."""
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return METHOD if user_quant == METHOD else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self._model = (model_name, revision)
        if hf_config is not None:
            add_description(hf_config, model_name)
            self._rename = _RENAMES.get(hf_config.model_type)
            if family := family_of(hf_config):
                self._deepseek = family, hf_config.num_hidden_layers

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._mappers.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        # For the other loaders. This is soon enough for vLLM's own models, but not for those of transformers.
        install_fusion(config := get_current_vllm_config())
        if self._deepseek and (chosen := config.load_config.load_format) not in (LOAD_FORMAT, DUMMY_FORMAT):
            raise ValueError(f"narrows builds this model in its own loader, so leave out --load-format {chosen}")
        if isinstance(layer, Attention | MLAAttention):
            return BaseKVCacheMethod(self) if uses_fp8_scales(layer.kv_cache_dtype) else None
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        if isinstance(layer, ParallelLMHead) and (head := Options.of(config).head) is not None:
            return NarrowsHeadMethod(prefix, head)
        if not isinstance(layer, LinearBase):
            return None
        # vLLM fills a layer's padding rows by writing to its float weight, and joins an indexer's wk to a float layer.
        is_float = prefix.rpartition(".")[2] in _ALWAYS_FLOAT or prefix.endswith(".indexer.wk")
        # Where ranks share a group of Mamba's, vLLM puts a loader for floats in the place of the layer's own.
        is_float |= prefix.endswith(".in_proj") and type(layer) is ColumnParallelLinear and layer.tp_size > 1
        if is_float or getattr(layer, "padding_size", None):
            return UnquantizedLinearMethod()
        names = stored_names(prefix, self.packed_modules_mapping)
        recipe = self._recipe_for(names, layer.input_size)
        if recipe is not None or self._is_stored_quantized(names):
            return NarrowsLinearMethod(prefix, recipe)
        return UnquantizedLinearMethod()

    def in_model(self, name: str) -> str:
        """What the model calls a tensor of the checkpoint, short of fusing it with others."""
        for mapper in self._mappers:
            name = next(iter(mapper.apply_list([name])), name)
        return re.sub(*self._rename, name) if self._rename else name

    def _experts_method(self, layer: Any, prefix: str) -> NarrowsMoEMethod | None:
        config, moe = get_current_vllm_config(), layer.moe_config
        # Only our loaders can make gpt-oss's hand over its experts.
        is_gpt_oss = _gpt_oss.is_gpt_oss(layer) and config.load_config.load_format in (LOAD_FORMAT, DUMMY_FORMAT)
        if not (is_gpt_oss or has_supported_activation(layer)):
            # Dequantized, gate and up would not be put back in alternate rows.
            if layer.activation.value == _gpt_oss.ACTIVATION and self._is_stored_quantized([prefix]):
                raise ValueError(f"narrows loads quantized experts like {prefix} only into vLLM's own gpt-oss model")
            return None
        recipe = self._recipe_for([prefix], moe.hidden_dim, moe.intermediate_size_per_partition * moe.tp_size)
        if recipe is None and not self._is_stored_quantized([prefix]):
            return None
        if recipe is not None and config.load_config.load_format == DUMMY_FORMAT and self._has_fp4_experts(config):
            recipe = QuantConfig("mxfp4_fp8", None)
        refuse_lora(prefix, config.lora_config, self.packed_modules_mapping)
        return NarrowsMoEMethod(prefix, recipe, moe)

    def _has_fp4_experts(self, config: Any) -> bool:
        """V4's and V4.1's settings name the scheme of the other layers."""
        hf_config = config.model_config.hf_config
        if self._deepseek is None or self._deepseek[0] == V32 or Options.of(config).names_a_scheme:
            return False
        return hasattr(hf_config, "quantization_config") and getattr(hf_config, "expert_dtype", "fp4") == "fp4"

    def _is_stored_quantized(self, names: list[str]) -> bool:
        if not self._reads_codes:
            return False
        if self._deepseek is None:
            return any(map(self._stored_modules.get, names))
        # A draft model has layers that the checkpoint knows by other names. Ours also take float weights.
        stored = [self._stored_modules.get(common_name(name, self._deepseek[1])) for name in names]
        return any(stored) or False not in stored

    def _recipe_for(self, names: list[str], *columns: int) -> QuantConfig | None:
        """How to quantize a module whose weights have these K. None leaves it as it is stored."""
        if self._options is None or self._options.skips(names):
            return None
        in_block = any(part.isdigit() for part in names[0].split(".")) and not _TOWER.search(names[0])
        if not (self._is_stored_quantized(names) if self._reads_codes else in_block):
            return None
        recipe = self._options.recipe
        multiple = column_multiple(recipe.scheme)
        if any(size % multiple for size in columns):
            message = "%s needs a multiple of %d input features, so narrows leaves each such %s as it is stored."
            logger.warning_once(message, recipe.scheme, multiple, names[0].rpartition(".")[2])
            return None
        return recipe

    @functools.cached_property
    def _reads_codes(self) -> bool:
        """Whether the weights come from a quantized checkpoint."""
        load_config = get_current_vllm_config().load_config
        if (chosen := load_config.load_format) == DUMMY_FORMAT:
            return False
        is_quantized = bool((checkpoint := open_settings(*self._model, load_config)) and checkpoint.is_quantized)
        if is_quantized and chosen != LOAD_FORMAT:
            raise ValueError(f"narrows reads a quantized checkpoint itself, so leave out --load-format {chosen}")
        return is_quantized

    @functools.cached_property
    def _options(self) -> Options | None:
        """None if a quantized checkpoint is to keep its own schemes."""
        config = get_current_vllm_config()
        options, load_config = Options.of(config), config.load_config
        if load_config.load_format == DUMMY_FORMAT:
            checkpoint = open_settings(*self._model, load_config)
            return (
                Options.of(config, **_dummy_defaults(checkpoint)) if checkpoint and checkpoint.is_quantized else options
            )
        if options.names_a_scheme or not self._reads_codes:
            return options
        if options.are_for_blocks:
            raise ValueError(f"{self._model[0]} is already quantized, so these options need a scheme to convert it to")
        return None

    @functools.cached_property
    def _stored_modules(self) -> dict[str, bool]:
        """The checkpoint's modules, and whether each is a quantized layer or holds one."""
        checkpoint = open_checkpoint(*self._model, get_current_vllm_config().load_config)
        modules: dict[str, bool] = {}
        for name, entry in decode(checkpoint, checkpoint.stored_tensors()).entries.items():
            for module in _holders(self.in_model(name) if self._deepseek is None else name):
                key = module if self._deepseek is None else common_name(module, self._deepseek[1])
                modules[key] = modules.get(key, False) or isinstance(entry, LazyWeight)
        return modules


def _dummy_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """There may be no tensors to say which layer has which scheme, so all get the one that the settings name."""
    scheme, group_size = checkpoint.declared_scheme
    if scheme not in DYNAMIC_SCHEMES:
        return {}
    fitting = (size for size in GROUP_SIZES if isinstance(group_size, int) and group_size % size == 0)
    # gpt-oss's format holds only experts.
    skip = ["*_proj"] if checkpoint.format == GptOssReader.name else []
    return {"scheme": scheme, "group_size": next(fitting, None), "skip": skip}


def _holders(name: str) -> Iterable[str]:
    while name := layer_of(name):
        yield name
