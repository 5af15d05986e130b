"""Recognizes transformers' modules of routed experts, and builds their quantized counterparts."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrows._hf._hooks import is_hooked, is_stock
from narrows._hf._mixin import Mixin, mix_in, original_class
from narrows._hf._replaceable import tensor_names
from narrows.nn._experts import PROJECTIONS, SWIGLUS, Experts, SeparateExperts, stack_layers, swiglu

_UNGATED_PROJECTIONS = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_LLAMA4 = "Llama4TextExperts"
_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}
_TRIAL_VALUES = (-1e4, -3, -0.5, 0.25, 2, 1e4)


class ExpertStack(NamedTuple):
    """A 3-D parameter that holds one layer of each expert, or its gate and its up projection."""

    # The module's name.
    experts: str
    parameter: str
    projections: tuple[str, ...]
    # The parameter's shape: `[E, K, N]` if transposed, and otherwise `[E, N, K]`.
    shape: tuple[int, ...]
    is_transposed: bool
    # Both are gpt-oss's: whether the projections' rows alternate, and whether the parameter `bias_key` is `[E, N]`.
    is_interleaved: bool = False
    has_bias: bool = False

    @property
    def key(self) -> str:
        return f"{self.experts}.{self.parameter}"

    @property
    def bias_key(self) -> str:
        return f"{self.key}_bias"

    @property
    def layers(self) -> list[str]:
        """Names such as "mlp.experts.3.up_proj", in the order of the parameter's rows."""
        return [f"{self.experts}.{expert}.{name}" for expert in range(self.shape[0]) for name in self.projections]

    @property
    def layer_shape(self) -> tuple[int, int]:
        rows, columns = self.shape[:0:-1] if self.is_transposed else self.shape[1:]
        return rows // len(self.projections), columns

    def view(self, stacked: Tensor, layer: str) -> Tensor:
        """The `[N, K]` weight of one of `layers`, or given the stacked biases, its bias."""
        _, expert, name = layer.rsplit(".", 2)
        rows = stacked[int(expert)].t() if self.is_transposed else stacked[int(expert)]
        part, parts = self.projections.index(name), len(self.projections)
        return rows[part::parts] if self.is_interleaved else rows.chunk(parts)[part]

    def joined_with(self, layer: str) -> list[str]:
        """The layers of one expert in this parameter, `layer` among them."""
        return [f"{layer.rpartition('.')[0]}.{name}" for name in self.projections]


def expert_stacks(name: str, module: Any) -> list[ExpertStack]:
    """The parameters of a module of float experts that narrows can run. Empty for any other module."""
    if "down_proj" not in module._parameters:
        return []
    if type(module).__name__ == _LLAMA4 and "act_fn" in module._modules:
        has_gate, is_transposed = True, True
    elif hasattr(module, "is_concatenated"):
        has_gate, is_transposed = module.has_gate, module.is_transposed
    else:
        return []
    projections: Mapping[str, tuple[str, ...]] = PROJECTIONS if has_gate else _UNGATED_PROJECTIONS
    has_bias = bool(getattr(module, "has_bias", False))
    tensors = {*projections, *(f"{parameter}_bias" for parameter in projections if has_bias)}
    # Any other tensor or module, such as a norm, takes part in some way of its own.
    if tensor_names(module) != tensors or not module._modules.keys() <= {"act_fn"}:
        return []
    if not (_swiglu_name(module) or _applies_act_fn(module)):
        return []
    layout = (is_transposed, _is_interleaved(module), has_bias)
    return [
        ExpertStack(name, parameter, parts, tuple(module._parameters[parameter].shape), *layout)
        for parameter, parts in projections.items()
    ]


def float_bias(experts: nn.Module, stack: ExpertStack, layer: str) -> Tensor | None:
    """A copy of the bias that a module of float experts has for one of the stack's layers."""
    if not stack.has_bias:
        return None
    return stack.view(experts.get_parameter(f"{stack.parameter}_bias").detach(), layer).clone()


def build_experts(original: Any, layers: Mapping[str, nn.Module]) -> nn.Module:
    """What takes the place of a module of float experts, given its layers by names such as "3.up_proj"."""
    gating = (swiglu_limit(original), name) if (name := _swiglu_name(original)) else (None, original.act_fn)
    return _assemble(layers, *gating, is_llama4=type(original).__name__ == _LLAMA4)


def rejoin_experts(experts: SeparateExperts) -> nn.Module:
    """Stacks experts that were partly float until now, if they can be stacked."""
    layers = {name: module for name, module in experts.named_modules() if name.count(".") == 1}
    return _assemble(layers, experts.swiglu_limit, experts.activation, is_llama4=isinstance(experts, RowsByExpert))


def fused_options(original: Any) -> dict[str, Any]:
    """The options of the `Experts` that stand for a module of float experts. No activation means that none can."""
    name = _swiglu_name(original)
    return {
        "activation": name or _gelu_name(original.act_fn),
        "swiglu_limit": swiglu_limit(original) if name else None,
        "weights_on_input": type(original).__name__ == _LLAMA4,
    }


def _assemble(
    layers: Mapping[str, nn.Module], limit: float | None, act_fn: str | nn.Module, *, is_llama4: bool
) -> nn.Module:
    activation, experts = act_fn if isinstance(act_fn, str) else _gelu_name(act_fn), None
    if activation is not None and "0.gate_proj" in layers:
        experts = stack_layers(layers, activation=activation, swiglu_limit=limit, weights_on_input=is_llama4)
    module = experts or SeparateExperts(layers, limit, act_fn)
    if is_llama4:
        mix_in(module, RowsByExpert)
        vars(module)["_count"] = len(layers) // 3
    return module


def _gelu_name(act_fn: nn.Module) -> str | None:
    """What `fused_moe` calls an activation, if it is a GELU."""
    x = torch.tensor(_TRIAL_VALUES, dtype=torch.float64, device="cpu")
    result = type(act_fn).forward(act_fn, x)
    matching = (name for name, form in _GELUS.items() if result.allclose(nn.functional.gelu(x, approximate=form), 1e-9))
    return next(matching, None)


class RowsByExpert(Mixin):
    """Llama 4's call: `[E * T, H]`, a copy of every token for each expert, already scaled by its routing weight.

    The copies for the experts that a token did not choose are zero. They get the id -1, so no work is spent on them.
    """

    _count: int

    def forward(self, hidden_states: Tensor) -> Tensor:
        owners = torch.arange(self._count, device=hidden_states.device)[:, None]
        ids = torch.where(hidden_states.ne(0).any(-1).view(self._count, -1), owners, -1).view(-1, 1)
        out: Tensor = super().forward(hidden_states, ids, torch.ones_like(ids, dtype=torch.float32))  # type: ignore[misc]
        return out


class RoutedByIds(Mixin):
    """Llama 4's MoE block. Its experts get the router's choices, and not a scaled copy of every token each."""

    _stock: Callable[..., Any]

    def forward(self: Any, hidden_states: Tensor) -> Any:
        experts = self.experts
        is_plain = not is_hooked(experts) and original_class(experts) is Experts and isinstance(experts, RowsByExpert)
        if not is_plain or not _is_stock_router(self.router) or original_class(self).forward is not self._stock:
            return super().forward(hidden_states)  # type: ignore[misc]
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k)
        routed = Experts.forward(experts, x, ids, weights)
        return self.shared_expert(x) + routed, logits


def _is_stock_router(router: nn.Module) -> bool:
    """Another may give a token more than `top_k` experts."""
    return type(router).__name__ == "Llama4Router" and not is_hooked(router)


def route_by_ids(module: nn.Module) -> None:
    """Does nothing for any module but Llama 4's MoE block around quantized experts."""
    kind = original_class(module)
    if kind.__name__ == "Llama4TextMoe" and isinstance(module.experts, RowsByExpert) and is_stock(kind.forward):
        mix_in(module, RoutedByIds)
        vars(module)["_stock"] = kind.forward


def swiglu_limit(experts: nn.Module) -> float | None:
    limit = getattr(experts, "swiglu_limit", getattr(experts, "limit", None))
    return None if limit in (None, math.inf) else limit


def activation_of(experts: Any) -> Callable[..., Tensor]:
    """What float experts compute from the outputs of an expert's gate, if it has one, and up projection."""
    if name := _swiglu_name(experts):
        return partial(swiglu, limit=swiglu_limit(experts), activation=name)
    return lambda first, up=1: experts.act_fn(first) * up


def _probe(experts: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gate and up values on both sides of any limit, and what the module's activation makes of them.

    Each family writes its own activation, so only a trial tells which one it is.
    """
    values = torch.tensor(_TRIAL_VALUES, dtype=torch.float64, device="cpu")
    gate_up = torch.cartesian_prod(values, values)
    gate, up = gate_up.chunk(2, dim=1)
    if _is_interleaved(experts):
        gate, up, gate_up = gate.T, up.T, gate_up.view(1, -1)
    if not hasattr(experts, "_apply_gate"):
        return gate, up, _stock_activation(experts)(gate) * up
    twin = copy.copy(experts)
    if "act_fn" in experts._modules:
        vars(twin)["act_fn"] = _stock_activation(experts)
    return gate, up, twin._apply_gate(gate_up)


def _stock_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """`act_fn` without its hooks, or the GPU kernel from the Hub that transformers may have put in its place."""
    return partial(type(experts.act_fn).forward, experts.act_fn)


def _is_interleaved(experts: Any) -> bool:
    return not getattr(experts, "is_concatenated", True)


def _swiglu_name(experts: Any) -> str | None:
    """Which of `SWIGLUS` the experts compute, if any."""
    if "gate_up_proj" not in experts._parameters:
        return None
    (gate, up, result), limit = _probe(experts), swiglu_limit(experts)
    return next((name for name in SWIGLUS if torch.allclose(result, swiglu(gate, up, limit, name), rtol=1e-9)), None)


def _applies_act_fn(experts: Any) -> bool:
    if "act_fn" not in experts._modules or "gate_up_proj" not in experts._parameters:
        return "act_fn" in experts._modules
    gate, up, result = _probe(experts)
    return torch.allclose(result, _stock_activation(experts)(gate) * up, rtol=1e-9)
