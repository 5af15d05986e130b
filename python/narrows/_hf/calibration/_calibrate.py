"""The loop over a model's decoder blocks."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf._hooks import is_hooked, is_stock
from narrows._hf._mixin import original_class
from narrows._hf._select import decoder_lists, text_decoder
from narrows._hf._skip import abbreviate_numbers
from narrows._hf.calibration._block import BlockCalibration, Results
from narrows._hf.calibration._replay import Replay
from narrows._hf.calibration._settings import Settings
from narrows._hf.calibration._smoothing_table import RULES, Rule
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Unapplied, layer_of
from narrows.checkpoint._progress import progress


class Calibration:
    """Calibrates the `chosen` layers of a model in eval mode. It changes nothing, and needs no weight of a block.

    A weight that several layers share has no one input, and gets no result. `unapplied` is what the model's
    checkpoint holds for other programs.
    """

    def __init__(self, model: Any, chosen: Collection[str], settings: Settings, unapplied: Unapplied) -> None:
        self._model, self._settings = model, settings
        self._modules = {name for name, _ in model.named_modules()}
        users = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self._tied = {layer_of(key) for key, x in model.named_parameters(remove_duplicate=False) if users[id(x)] > 1}
        self._chosen = {layer for layer in chosen if not self._tied & {layer, layer.rsplit(".", 2)[0]}}
        # The names of the blocks in order, and of those up to the last that has a chosen layer.
        self.all_blocks = _block_names(model, chosen)
        self.blocks = list(self.all_blocks)
        while self.blocks and not any(layer.startswith(f"{self.blocks[-1]}.") for layer in chosen):
            self.blocks.pop()
        self._rules = RULES.get(model.config.get_text_config().model_type, ())
        if unapplied.tensors:  # The scales of a quantized KV cache are for the values as they are.
            self._rules = tuple(rule for rule in self._rules if not rule.source.startswith("self_attn."))

    def keys_that_may_change(self, block: str) -> set[str]:
        """Of the float tensors."""
        return {f"{block}.{rule.source}.{part}" for rule in self._rules for part in ("weight", "bias")}

    @torch.no_grad()
    def run(
        self, windows: Sequence[Tensor], device: torch.device, copy_block: Callable[[str], nn.Module]
    ) -> Iterator[Results]:
        """Gives each block's results, and holds none of its floats by then. `copy_block` takes a block's name."""
        blocks = [self._model.get_submodule(name) for name in self.all_blocks]
        floats, quantized = (Replay(text_decoder(self._model), blocks, windows, device) for _ in range(2))
        dynamic: list[str] = []
        for name in progress(self.blocks, "Calibrating"):
            if floats.is_skipped():
                floats.skip()
                quantized.skip()
                yield {}
                continue
            results = self._start(name, copy_block(name).eval().to(device), device).run(floats, quantized)
            dynamic += self._dynamic_layers(results)
            yield results
        if dynamic:
            warnings.warn(
                f"found no one input scale that suits {', '.join(self._abbreviated(dynamic))}, so the scheme there is "
                f"{self._settings.dynamic.scheme}",
                stacklevel=1,
            )

    def _start(self, name: str, block: nn.Module, device: torch.device) -> BlockCalibration:
        dtypes = {key: parameter.dtype for key, parameter in block.named_parameters()}
        for key, parameter in block.named_parameters(name):
            if parameter.ndim > 1 and parameter.numel() and not torch.stack(parameter.aminmax()).isfinite().all():
                raise ValueError(f"cannot calibrate with {key}: it must be finite, and has a NaN or an infinity")
        # Most CPUs are several times slower in 16-bit floats.
        block = block.float() if device.type == "cpu" else block
        rules = [rule for rule in self._rules if self._holds(rule, name, block)]
        return BlockCalibration(name, block, self._chosen, self._settings, rules, dtypes)

    def _holds(self, rule: Rule, name: str, block: nn.Module) -> bool:
        """A rule is about transformers' own code. The user's might read the channels too."""
        modules = dict(block.named_modules())
        names = {rule.source, *rule.targets}
        if not names <= modules.keys() or f"{name}.{rule.source}" in self._tied:
            return False
        involved = [modules[each] for each in {"", *names, *map(layer_of, names)}]
        if any("forward" in vars(x) for x in involved) or any(is_hooked(modules[each]) for each in names):
            return False
        return all(type(x) is nn.Linear or is_stock(original_class(x).forward) for x in involved)

    def _dynamic_layers(self, results: Results) -> list[str]:
        """Those that were to be static. Routed experts never are."""
        schemes = {layer_of(key): value.scheme for key, value in results.items() if isinstance(value, QuantizedWeight)}
        return [layer for layer in schemes if schemes[layer] != self._settings.scheme and layer in self._modules]

    def _abbreviated(self, layers: list[str]) -> Iterator[str]:
        """As in "model.layers.{0-2,11}.mlp.down_proj", which is also a pattern for `skip`."""
        start, numbers = layer_of(self.blocks[0]), dict[str, list[int]]()
        for layer in layers:
            number, _, rest = layer.removeprefix(f"{start}.").partition(".")
            numbers.setdefault(rest, []).append(int(number))
        return (f"{start}.{abbreviate_numbers(each)}.{rest}" for rest, each in numbers.items())


def _block_names(model: Any, layers: Collection[str]) -> list[str]:
    """The members of the outermost list that holds the `layers`."""
    lists = set(decoder_lists(model))
    names = [name for name, module in model.named_modules() if module in lists]
    # A list of plain layers, such as Gemma 3n has, is not one of blocks.
    holders = [name for name in names if any(layer_of(layer).startswith(f"{name}.") for layer in layers)]
    outermost = [name for name in holders if not any(name.startswith(f"{other}.") for other in holders)]
    if len(outermost) > 1:
        raise ValueError(f"cannot calibrate a {type(model).__name__}, whose blocks lie in {' and '.join(outermost)}")
    return [f"{name}.{index}" for name in outermost for index in range(len(model.get_submodule(name)))]
