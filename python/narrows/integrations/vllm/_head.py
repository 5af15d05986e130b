"""vLLM's output head."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from narrows._ops.linear import linear
from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight
from narrows.integrations.vllm._layers import after_each_load, overwrite
from narrows.nn._linear import Linear


class NarrowsHeadMethod(UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """Multiplies by a quantized copy of the weight.

    The float weight stays, since tied embeddings and draft models read it, and vLLM loads and reloads it as usual.
    """

    def __init__(self, name: str, recipe: QuantConfig) -> None:
        self._name, self._recipe, self._batch_invariant = name, recipe, envs.VLLM_BATCH_INVARIANT
        self._weight: QuantizedWeight | None = None

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        after_each_load(layer, lambda: self._quantize(layer))

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload calls this before a tied weight is final."""

    def _quantize(self, layer: Any) -> None:
        weight = self._recipe.quantize(self._name, layer.weight.data)
        if self._weight is None:
            self._weight = weight
        else:
            overwrite(self._name, Linear(self._weight), Linear(weight))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self._weight is not None
        return linear(x, self._weight, bias, batch_invariant=self._batch_invariant)
