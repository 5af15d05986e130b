"""Hands a quantized checkpoint to a vLLM model as the float checkpoint that it stands for.

So the formats stay in narrows.checkpoint, and what goes where stays in vLLM's models.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader, register_model_loader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from narrows.checkpoint._entries import some
from narrows.checkpoint._files import CONFIG, Files
from narrows.checkpoint._format import Reader
from narrows.checkpoint._read import Checkpoint
from narrows.integrations.vllm._compile_key import add_layout
from narrows.integrations.vllm._deepseek.build import build_model
from narrows.integrations.vllm._deepseek.family import family_of
from narrows.integrations.vllm._experts import is_gpt_oss_layer
from narrows.integrations.vllm._fusion import install_fusion
from narrows.integrations.vllm._gpt_oss import load_expert_by_expert
from narrows.integrations.vllm._layers import after_each_load
from narrows.integrations.vllm._source import METHOD
from narrows.integrations.vllm._stream import WeightStream

LOAD_FORMAT, DUMMY_FORMAT = "auto", "dummy"
_MISTRAL_CONFIG = "params.json"
# Not every model lists these in its packed_modules_mapping.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
}


@functools.cache
def install_loader() -> None:
    """A quantization method cannot name its loader, so a process that uses ours puts ours in the place of vLLM's."""
    register_model_loader(LOAD_FORMAT)(NarrowsLoader)
    register_model_loader(DUMMY_FORMAT)(NarrowsDummyLoader)


def open_checkpoint(model: str, revision: str | None, load_config: Any) -> Checkpoint:
    return Checkpoint(_download(model, revision, load_config, "*.json", "*.safetensors"))


def open_settings(model: str, revision: str | None, load_config: Any) -> Checkpoint | None:
    """The checkpoint without its weights, or None if it is only in Mistral's own format."""
    files = _download(model, revision, load_config, "*.json")
    return None if files.find(_MISTRAL_CONFIG) and not files.find(CONFIG) else Checkpoint(files)


def _download(model: str, revision: str | None, load_config: Any, *patterns: str) -> Files:
    """vLLM does any downloading, so that its options and locks apply."""
    folder = model
    for pattern in () if Path(model).is_dir() else patterns:
        folder = download_weights_from_hf(
            model, load_config.download_dir, [pattern], revision, ignore_patterns=load_config.ignore_patterns
        )
    return Files(folder)


def _refuse_mistrals_model(checkpoint: Checkpoint, hf_config: Any) -> None:
    """Where a repository has both formats, vLLM builds a model that would drop the projector of transformers' files."""
    is_other_model = hf_config.architectures != checkpoint.config.get("architectures")
    if checkpoint.files.find(_MISTRAL_CONFIG) and "text_config" in checkpoint.config and is_other_model:
        raise ValueError(f"narrows reads the weights that go with {CONFIG}, so add --config-format hf")


def stored_names(module: str, packed_modules: Mapping[str, Sequence[str]]) -> list[str]:
    """A module's own name, then those of the layers that it may be fused from."""
    parent, dot, last = module.rpartition(".")
    return [module, *(parent + dot + part for part in packed_modules.get(last, _FUSED.get(last, ())))]


def uses_fp8_scales(cache_dtype: str) -> bool:
    """E5M2 has the range to do without, and vLLM refuses scales for it. DeepSeek's formats hold their own."""
    return bool(is_quantized_kv_cache(cache_dtype)) and not cache_dtype.endswith(("fp8_e5m2", "_ds_mla"))


def _load_for_compilation(load_model: Callable[..., Any], vllm_config: Any, model_config: Any, prefix: str) -> Any:
    install_fusion(vllm_config)
    model = load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
    add_layout(model, vllm_config)
    return model


def _adapt_loader(model: nn.Module) -> None:
    if any(map(is_gpt_oss_layer, model.modules())):
        load_expert_by_expert(model)


class _ModelBuilder:
    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        create = functools.partial(super().create_model, vllm_config, model_config, prefix)  # type: ignore[misc]
        family = family_of(model_config.hf_config) if model_config.quantization == METHOD else None
        return create() if family is None else build_model(family, vllm_config, create)


class NarrowsDummyLoader(_ModelBuilder, DummyModelLoader):  # type: ignore[misc]
    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if model_config.quantization != METHOD:
            return super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        model = _load_for_compilation(super().load_model, vllm_config, model_config, prefix)
        _adapt_loader(model)
        return model


class NarrowsLoader(_ModelBuilder, DefaultModelLoader):  # type: ignore[misc]
    """Leaves float checkpoints, and the models of other methods, to its base class."""

    enable_weights_track: bool | None
    # Of the checkpoint that the model was last loaded from, or None if the base class read it.
    _stream: WeightStream | None = None
    _fp8_cache = False
    _is_first_load = False
    _is_draft = False

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if model_config.quantization != METHOD:
            return super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        # vLLM looks for unfilled parameters only in float models, unless it is asked to.
        if self.enable_weights_track is None:
            self.enable_weights_track = True
        self._fp8_cache = uses_fp8_scales(vllm_config.cache_config.cache_dtype)
        self._quant_config, self._is_first_load = vllm_config.quant_config, True
        self._is_draft = model_config.runner_type == "draft"
        return _load_for_compilation(super().load_model, vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if self._is_first_load:
            _adapt_loader(model)
        super().load_weights(model, model_config)
        if self._stream is not None and self._is_first_load:
            self._add_biases(model, self._stream)
            self._decode_later_weights(model)
        self._is_first_load = False

    def track_weights_loading(self, model: nn.Module, loaded: set[str] | None, **options: Any) -> None:
        """vLLM gives a draft model the target's embedding and head later, if the checkpoint has none for it."""
        if self._is_draft and loaded is not None:
            shared = (name for name, module in model.named_modules() if isinstance(module, VocabParallelEmbedding))
            loaded = loaded | {f"{name}.weight" for name in shared}
        super().track_weights_loading(model, loaded, **options)

    def reload_model(self, vllm_config: Any, model_config: Any, model: nn.Module, **options: Any) -> None:
        if model_config.quantization == METHOD:
            old, new = self._stream, self._open(model_config)
            if changed := old.differences(new) if old and new else ["every layer"] if old or new else []:
                raise ValueError(
                    f"cannot reload from {model_config.model}, which differs from the loaded checkpoint in the scheme "
                    f"or the shape of {some(changed)}; the model is unchanged"
                )
            self._stream = new
        super().reload_model(vllm_config, model_config, model, **options)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        if self._stream is None or self._stream.was_read:
            self._stream = self._open(model_config) if model_config.quantization == METHOD else None
        yield from super().get_all_weights(model_config, model) if self._stream is None else self._stream.from_files()

    def _open(self, model_config: Any) -> WeightStream | None:
        place, hf_config = (model_config.model, model_config.revision, self.load_config), model_config.hf_config
        settings = open_settings(*place)
        if settings is None and getattr(hf_config, "quantization_config", None):
            raise ValueError(f"narrows reads no quantized weights in Mistral's own format, and there is no {CONFIG}")
        if settings is None or settings.format == Reader.name:
            return None
        _refuse_mistrals_model(settings, hf_config)
        return WeightStream(open_checkpoint(*place), model_config.dtype, fp8_cache=self._fp8_cache)

    def _decode_later_weights(self, model: Any) -> None:
        """Trainers hand their weights to the model itself."""
        load_floats = model.load_weights

        @functools.wraps(load_floats)
        def load_weights(weights: Iterable[tuple[str, Tensor]]) -> Any:
            assert self._stream is not None
            loaded = load_floats(self._stream.from_tensors(weights))
            self._add_biases(model, self._stream)
            return loaded

        def check_complete() -> None:
            assert self._stream is not None
            self._stream.check_complete()

        model.load_weights = load_weights
        after_each_load(model, check_complete)

    def _add_biases(self, model: nn.Module, stream: WeightStream) -> None:
        """Smoothing gives biases to layers that the architecture builds without, and vLLM drops those in silence."""
        biases = {self._quant_config.in_model(name): bias for name, bias in stream.take_float_biases().items()}
        for name, module in model.named_modules() if biases else ():
            if getattr(module, "bias", None) is not None:
                continue
            keys = {f"{layer}.bias" for layer in stored_names(name, self._quant_config.packed_modules_mapping)}
            for key in biases.keys() & keys:
                if not (bias := biases[key].read()).any():
                    continue
                if not isinstance(module, RMSNorm | GemmaRMSNorm) or bias.shape != module.weight.shape:
                    kind = type(module).__name__
                    raise ValueError(f"the checkpoint holds {key}, for which vLLM's {kind} has no place")
                if not self._is_first_load:
                    raise ValueError(f"the new weights have a {key}, which the old lacked; restart vLLM with them")
                module.bias = nn.Parameter(bias.to(module.weight.device), requires_grad=False)
                module.register_forward_hook(_add_bias)


def _add_bias(norm: Any, _inputs: object, output: Any) -> Any:
    """A norm that is given a residual also returns the sum that it normalized."""
    if isinstance(output, tuple):
        return _add_bias(norm, _inputs, output[0]), *output[1:]
    return (output + norm.bias).to(output.dtype)
