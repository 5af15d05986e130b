"""`NarrowsConfig`, and the quantizer by which transformers' `from_pretrained` puts layers on narrows' kernels."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from narrows._devices import resolve_device
from narrows._hf._compat import ConversionOps, QuantizationConfigMixin
from narrows._hf._convert import (
    experts_from,
    quantize_stack,
    replace_head,
    replace_module,
    sharing_weights,
    without_device_hooks,
)
from narrows._hf._fusion import fuse_projections
from narrows._hf._mixin import mix_in
from narrows._hf._model_methods import ModelMethods
from narrows._hf._select import as_rows, find_head, is_linear, select_layers
from narrows._hf._skip import parse_skip
from narrows._hf.loading._config import repair_config
from narrows._hf.loading._load_plan import LoadPlan
from narrows._hf.loading._meta_model import MetaModel
from narrows._hf.loading._origin import record_origin
from narrows._hf.models import adapt_model
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES, bytes_per_element
from narrows.checkpoint._entries import layer_of
from narrows.checkpoint._files import Files
from narrows.checkpoint._read import Checkpoint, raise_first
from narrows.nn._linear import Linear

_METHOD = "narrows"


@register_quantization_config(_METHOD)
class NarrowsConfig(QuantizationConfigMixin):
    """The `quantization_config` by which transformers' `from_pretrained` quantizes a float model while it loads.

    The arguments and the result are those of `quantize_model`.
    """

    zero_points = False

    def __init__(
        self,
        scheme: str,
        *,
        group_size: int | None = 128,
        zero_points: bool = False,
        skip: Iterable[str] = (),
        quantize_head: bool = False,
    ) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.scheme = QuantConfig(scheme, group_size, zero_points=zero_points).scheme
        self.group_size = group_size
        self.zero_points = zero_points
        self.skip = list(parse_skip(skip))
        self.quantize_head = quantize_head

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(settings, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NarrowsConfig) and vars(self) == vars(other)


class LayerQuantizer(HfQuantizer):
    """Builds quantized modules as transformers' loader reaches their weights, and puts them in place afterwards.

    Until then the model keeps its float modules, so that transformers initializes, ties and places it as usual. The
    weights that are quantized are placeholders in them, which take no memory.
    """

    # Set before loading: the plan, and the bytes for each element of the keys that become quantized modules.
    _plan: LoadPlan
    _element_sizes: dict[str, float]

    def __init__(self, quantization_config: QuantizationConfigMixin, **_options: Any) -> None:
        super().__init__(quantization_config, pre_quantized=False)
        self._element_sizes = {}
        self._modules: dict[str, nn.Module] = {}
        # By module, the layers of experts whose other parameter is yet to come.
        self._waiting: dict[str, dict[str, nn.Module]] = {}
        self._failure: Exception | None = None

    @abstractmethod
    def build_layers(self, key: str, tensor: Tensor) -> dict[str, nn.Module]:
        """The layers, by name, for a linear layer's weight or a parameter of experts, on the tensor's device."""

    def validate_environment(self, *_arguments: Any, device_map: Any = None, **_options: Any) -> None:
        """accelerate moves offloaded weights to the GPU for each call, and knows only tensors."""
        if isinstance(device_map, dict):
            places = list(device_map.values())
            if "disk" in places or len({resolve_device(place).type for place in places}) > 1:
                raise ValueError(
                    "narrows cannot offload layers: device_map must put the whole model on GPUs or on the CPU, "
                    f"and it has {', '.join(sorted({str(place) for place in places}))}"
                )

    def param_needs_quantization(self, model: Any, param_name: str, **_options: Any) -> bool:
        return param_name in self._element_sizes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._element_sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return _Receive(self)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def receive(self, key: str, tensor: Tensor) -> Tensor:
        """Returns what the float module holds in the meantime."""
        if key not in self._element_sizes:
            return tensor
        try:
            if self._failure is None:
                self._collect(key, self.build_layers(key, tensor))
        except Exception as error:  # The loader would log it, and go on to initialize the weight at random.
            self._failure = error
        return tensor.new_zeros(()).expand(self._plan.meta.shapes[key])

    def _collect(self, key: str, layers: dict[str, nn.Module]) -> None:
        name, meta = layer_of(key), self._plan.meta
        if key not in meta.stacks:
            self._modules |= layers
        elif name not in self._waiting:
            self._waiting[name] = layers
        else:
            self._modules[name] = experts_from(meta.model.get_submodule(name), name, self._waiting.pop(name) | layers)
            self.place_experts(self._modules[name])

    def place_experts(self, experts: nn.Module) -> None:
        """Runs as soon as a block's experts are built."""

    def install(self, model: Any) -> None:
        """Ends the load: the model gets its modules, and this object lets go of everything."""
        plan, modules, failure = self._plan, self._modules, self._failure
        del self._plan
        self._modules, self._failure = {}, None
        if failure is not None:
            raise failure
        linear = [name for name, module in model.named_modules(remove_duplicate=False) if is_linear(module)]
        for group in sharing_weights(model, linear):
            if built := next((modules[name] for name in group if name in modules), None):
                modules |= {name: Linear(built.weight) for name in group if name not in modules}  # type: ignore[arg-type]
        for name, module in modules.items():
            bias = model.get_submodule(name)._parameters.get("bias")
            if isinstance(module, Linear) and module.bias is None and bias is not None:
                module.bias = nn.Parameter(bias.detach(), requires_grad=False)
            replace_module(model, name, module)
        self.finish(model, plan)
        fuse_projections(model)
        mix_in(model, ModelMethods)

    @abstractmethod
    def finish(self, model: Any, plan: LoadPlan) -> None:
        """Runs once the modules are in place, and before they are fused."""

    def _process_model_after_weight_loading(self, model: Any, **_options: Any) -> Any:
        with without_device_hooks(model):
            self.install(model)
            if self.adapts_model(model):
                adapt_model(model)
        return model

    def adapts_model(self, model: Any) -> bool:
        return True


def element_size(scheme: str) -> float:
    """At most the bytes that a weight's element takes with its scales, by which transformers fills the devices."""
    descriptor = SCHEMES[scheme]
    smallest = min(descriptor.group_sizes, default=None)
    return bytes_per_element(scheme, smallest, descriptor.allows_zero_points, is_general=True)


class _Receive(ConversionOps):
    def __init__(self, quantizer: LayerQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_patterns: Any, **_context: Any) -> dict[str, Any]:
        tensors = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        return {key: self._quantizer.receive(key, tensor) for key, tensor in tensors.items()}


@register_quantizer(_METHOD)
class NarrowsQuantizer(LayerQuantizer):
    """Quantizes the float weights that transformers reads."""

    quantization_config: NarrowsConfig

    def update_tp_plan(self, config: Any) -> Any:
        """The one hook that sees the config before the model is built. Later releases have the next one instead."""
        repair_config(config)
        return config

    update_attn_implementation = update_tp_plan

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        files = options.get("checkpoint_files")
        if not files or not str(files[0]).endswith(".safetensors"):
            raise ValueError("NarrowsConfig reads only safetensors files; for other weights, use quantize_model")
        settings = self.quantization_config
        self._config = QuantConfig(settings.scheme, settings.group_size, zero_points=settings.zero_points)
        checkpoint = Checkpoint(Files(Path(files[0]).parent))
        checkpoint.require_float()
        self._source = checkpoint.format, checkpoint.config
        self._plan = plan = LoadPlan(MetaModel(model), checkpoint.contents())
        raise_first(plan.mismatches)
        # Under another head, or as the text part of a multimodal model, a model may well lack or leave out tensors.
        if model.can_generate():
            raise_first(plan.missing)
            if "text_config" not in checkpoint.config or model.config.get_text_config() is not model.config:
                raise_first(plan.surplus)
        selection = select_layers(
            model, settings.skip, plan.stored_names, with_head=settings.quantize_head, scheme=settings.scheme
        )
        # A tied head gets its weight only at the end of the load.
        head = find_head(model)
        self._head = head if head is not None and selection.pop(head, []) else None
        self._chosen = {layer for layers in selection.values() for layer in layers}
        keys = [f"{name}.weight" for name in selection if name in plan.meta.linear_layers]
        keys += [key for key, stack in plan.meta.stacks.items() if stack.experts in selection]
        self._element_sizes = dict.fromkeys(keys, element_size(self._config.scheme))
        self._stack_keys, self._received = set(plan.meta.stacks), set[str]()

    def param_needs_quantization(self, model: Any, param_name: str, **_options: Any) -> bool:
        return param_name in self._element_sizes or param_name in self._stack_keys

    def receive(self, key: str, tensor: Tensor) -> Tensor:
        self._received.add(key)
        # transformers transposes only some models' experts, and never square ones.
        if key in self._plan.transposed:
            tensor = self._plan.stacked(key).read().to(tensor)
        return super().receive(key, tensor)

    def install(self, model: Any) -> None:
        # transformers stacks only some models' experts, and has initialized the others at random.
        for key in set() if self._plan.missing else self._stack_keys - self._received:
            stacked = self._plan.stacked(key).read().to(model.get_parameter(key))
            model.get_parameter(key).data = super().receive(key, stacked)
        super().install(model)

    def build_layers(self, key: str, tensor: Tensor) -> dict[str, nn.Module]:
        meta, layer = self._plan.meta, layer_of(key)
        if key not in meta.stacks:
            return {layer: Linear(self._config.quantize(layer, as_rows(meta.linear_layers[layer], tensor)))}

        def bias_of(layer: str) -> Tensor | None:
            """transformers may not have read the experts' biases yet."""
            bias = self._plan.expert_bias(meta.stacks[key], layer)
            return None if bias is None else bias.read().to(tensor)

        return quantize_stack(self._config, meta.stacks[key], tensor, bias_of, self._chosen)

    def finish(self, model: Any, plan: LoadPlan) -> None:
        if self._head is not None:
            replace_head(model, self._head, self._config)
        record_origin(model, plan, *self._source)
