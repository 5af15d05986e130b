"""Finds the entry of `targets` or `ignore` that decides for a layer."""

import re
from collections.abc import Collection, Sequence

from narrows.checkpoint._entries import layer_of
from narrows.checkpoint._expressions import match_expressions
from narrows.checkpoint._layer import StoredLayer

# Targets name modules, and the models of transformers and vLLM do not call all of them what the files do.
_MODULE_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    **dict.fromkeys(("gate_proj", "up_proj"), ("gate_up_proj",)),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), ("fused_qkv_a_proj",)),
    "gate_up_proj": ("gate_proj",),
    "w1": ("gate_proj",),
    "w3": ("up_proj",),
    "w2": ("down_proj",),
}
_MODULE_PATHS = {
    "language_model.model.": "model.language_model.",
    "model.language_model.": "language_model.model.",
    ".block_sparse_moe.": ".mlp.",
}
_CLASS = re.compile(r"[A-Z]\w*")


def as_patterns(given: object) -> list[str]:
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"targets and ignore in quantization_config must be lists of strings, got {given!r:.200}")
    return patterns


def is_attention(target: str) -> bool:
    """Whether a target is an attention module, and not a layer in it."""
    return target.rstrip("$").endswith(("Attention", "attn", "attention"))


class Targets:
    """Exact names, `re:` expressions and class names, in the library's order of precedence."""

    def __init__(self, targets: Collection[str], ignore: Collection[str], layers: Sequence[StoredLayer]) -> None:
        self._targets, self._ignore = set(targets), set(ignore)
        expressions = sorted(text for text in {*targets, *ignore} if text.startswith("re:"))
        names = sorted({name for layer in layers for name in _names(layer)}) if expressions else []
        matches = match_expressions([text[3:] for text in expressions], names)
        self._first_expression: dict[str, str] = {}
        for text in reversed(expressions):
            if text in self._targets:
                self._first_expression |= dict.fromkeys(matches[text[3:]], text)
        self._ignore.update(*(matches[text[3:]] for text in expressions if text in self._ignore))
        self._classes = [text for text in targets if _CLASS.fullmatch(text) and not is_attention(text)]

    def best(self, layer: StoredLayer) -> str | None:
        """The target for a layer that has codes or scales, or None if the settings leave it float."""
        if layer.name in self._ignore:
            return None
        for name in _names(layer):
            if target := name if name in self._targets else self._first_expression.get(name):
                return target
        # Only the model knows a layer's class. Experts may have one of their own, and any other is likely Linear.
        is_expert = ".experts." in layer.name
        return min(self._classes, key=lambda name: (_names_experts(name) != is_expert, name != "Linear"), default=None)


def _names_experts(class_name: str) -> bool:
    return "expert" in class_name.lower() or "moe" in class_name.lower()


def _names(layer: StoredLayer) -> list[str]:
    """The layer's stored name, and then those that its module may have."""
    parent, _, last = layer.name.rpartition(".")
    names = [layer.name, *(f"{parent}.{other}" for other in _MODULE_NAMES.get(last, ()))]
    if layer.stack:
        names.append(layer.stack)
    if layer_of(parent).endswith("experts"):
        names.append(layer_of(parent))
    return names + [name.replace(old, new) for old, new in _MODULE_PATHS.items() for name in names if old in name]
