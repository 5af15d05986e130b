"""A decode step in a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from narrows._hf._hooks import is_hooked
from narrows._hf.generation._cuda_graph import capture
from narrows._hf.models.deepseek_v4._decoder import Decoder
from narrows.nn._deepseek_v41._cache import DeepseekV41Cache
from narrows.nn._module import quantized_weights


def can_capture(decoder: Decoder) -> bool:
    """A graph replays kernels, so a hook would run only at the capture."""
    return decoder.device.type == "cuda" and not any(map(is_hooked, decoder.modules()))


class DecodeGraph:
    """Steps of as many rows as `inputs` have. The capture runs the step that `cache` has begun, which may run again."""

    def __init__(self, decoder: Decoder, cache: DeepseekV41Cache, inputs: Sequence[Tensor]) -> None:
        self.decoder, self._modules = decoder, list(decoder.modules())
        # The graph has their addresses, so they must outlive any change to the model.
        self._memory = _memory(decoder)
        self._inputs = static = [tensor.to(decoder.device, copy=True) for tensor in inputs]
        # What torch allocates for a capture is shared with later ones, which may be outside of inference mode.
        with torch.inference_mode(False):
            self._replay = capture(torch.inference_mode()(lambda: decoder(cache, *static)))

    def misses_hooks(self) -> bool:
        """Whether a module has got one since the capture."""
        return any(map(is_hooked, self._modules))

    def is_outdated(self) -> bool:
        """Whether a module or a weight has been replaced."""
        return list(self.decoder.modules()) != self._modules or _memory(self.decoder).keys() != self._memory.keys()

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """The next step overwrites the result."""
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor, non_blocking=True)
        return self._replay()


def _memory(module: nn.Module) -> dict[int, object]:
    tensors = (*module.parameters(), *module.buffers())
    return {**{t.data_ptr(): t.detach() for t in tensors}, **{id(w): w for w in quantized_weights(module)}}
