"""What each checkpoint format provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Entries, LazyTensor, LazyWeight, Unapplied
from narrows.checkpoint._files import CONFIG, Files
from narrows.checkpoint._layer import StoredLayer
from narrows.checkpoint._tensors import standard_weights


class Reader:
    """Reads a float checkpoint. Each quantized format overrides what differs."""

    name: ClassVar[str] = "float"
    # False too where the settings quantize nothing but the KV cache.
    has_quantized_layers = False

    def declared_scheme(self) -> tuple[str | None, int | None]:
        """The scheme and group size of most layers, as far as the settings tell without the tensors."""
        return None, None

    def weights_file(self, files: Files) -> str:
        return standard_weights(files)

    def take_layers(self, tensors: dict[str, LazyTensor]) -> list[StoredLayer]:
        """Removes the tensors that hold several layers in a way of this format's own, and returns those layers."""
        return []

    def prepare(self, layers: Sequence[StoredLayer]) -> None:
        """Does the work that needs all the layers at once, before `read_layer`."""

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        """Claims a quantized layer's tensors, all but its bias. None for a float layer."""
        return None

    def other_faults(self, tensors: Collection[str]) -> dict[str, str]:
        """Faults that no stored layer shows, as in `Contents.faults`."""
        return {}

    def unapplied_settings(self, tensors: Collection[str]) -> dict[str, Any]:
        """What this format's writer must say of the tensors that were set aside."""
        return {}


@dataclass
class Draft:
    """A checkpoint that is yet to be written."""

    config: dict[str, Any]
    entries: Entries
    # Each linear layer's name in the model, and its name among the entries.
    layer_names: dict[str, str]
    # The entries that are biases where the architecture has none.
    added_biases: Collection[str]
    unapplied: Unapplied = field(default_factory=Unapplied)
    # The output head's name among the entries.
    head: str | None = None
    # Whether the weights that come from no file are quantized only to be written, so nobody has their values yet.
    may_round: bool = False


class Writer(ABC):
    name: ClassVar[str]
    # The start of the weight files' names.
    stem: ClassVar[str]
    schemes: ClassVar[Collection[str]]

    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    @classmethod
    def check_scheme(cls, scheme: str) -> None:
        if scheme not in cls.schemes:
            raise ValueError(f"the {cls.name} format cannot hold {scheme}, only {', '.join(cls.schemes)}")

    def together(self, layer: str) -> list[str]:
        """The layers that `prepare` must see along with `layer`, itself included."""
        return [layer]

    def prepare(self, layers: Mapping[str, dict[str, Any]]) -> None:  # noqa: B027
        """May change the unpacked parts of the layers of `together`, but not their values, before they are encoded."""

    @abstractmethod
    def encode(self, layer: str, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        """The tensors to store, by the last part of their names. `parts` is `weight.unpack()`."""

    def omits(self, name: str) -> bool:
        """Whether a float entry is needless in this format."""
        return False

    def keeps(self, name: str) -> bool:
        """Whether the format has a place for an unapplied tensor. Asked once every layer has been encoded."""
        return False

    @abstractmethod
    def describe(self) -> dict[str, dict[str, Any]]:
        """The JSON files by name, config.json among them, once every layer has been encoded."""


class FloatWriter(Writer):
    """Writes a model that has no quantized layer, as transformers does."""

    name = Reader.name
    stem = "model"
    schemes = ()

    def encode(self, layer: str, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        raise ValueError("it is quantized")

    def describe(self) -> dict[str, dict[str, Any]]:
        return {CONFIG: self.draft.config}
