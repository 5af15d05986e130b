"""Takes each float tensor from transformers' loader as it is read, through the hook that it offers to quantizers."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_METHOD = "narrows_receiver"


class Receiver(ConversionOps):
    """Moves each tensor to the device, and keeps the loader from filling the `reserved` ones with random numbers.

    Those stay on the meta device until the caller replaces their modules, so transformers sees only the float model.
    """

    def __init__(self, device: torch.device, reserved: set[str]) -> None:
        self._device = device
        self._reserved = reserved
        self._failure: Exception | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Receiver":
        """The loader copies the config that carries this object."""
        return self

    def convert(self, input_dict: dict[str, Any], *_patterns: Any, **context: Any) -> dict[str, Any]:
        context["missing_keys"].difference_update(self._reserved)
        try:
            tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
            return {name: tensor.to(self._device) for name, tensor in tensors.items()}
        except Exception as error:  # The loader would only log that the device's memory ran out.
            self._failure = self._failure or error
            raise

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


class ReceiverConfig(QuantizationConfigMixin):
    def __init__(self, receiver: Receiver) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.receiver = receiver

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _ReceiverHook(HfQuantizer):
    quantization_config: ReceiverConfig

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_options: Any) -> bool:
        return True

    def get_quantize_ops(self) -> Receiver:
        return self.quantization_config.receiver

    def postprocess_model(self, model: PreTrainedModel, **_options: Any) -> PreTrainedModel:
        """Leaves no trace of the hook in the model."""
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return model

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
