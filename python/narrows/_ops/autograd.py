"""The operators have no derivatives. A forward pass may record gradients, and asking for one through them raises."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_torch_library = torch.library.Library("narrows", "FRAGMENT")


def _no_gradient(operator: str) -> RuntimeError:
    return RuntimeError(
        f"narrows.{operator} is for inference, and has no gradient: differentiate the float model, or detach its inputs"
    )


def _raise_no_gradient(_gradient: Tensor, operator: str) -> Tensor:
    raise _no_gradient(operator)


# torch.compile traces the backward pass along with the forward one. An exception there would fail the forward pass too,
# so the backward pass calls an operator, which traces as a scalar and raises only when it runs.
_torch_library.define("no_gradient(Tensor gradient, str operator) -> Tensor")
_torch_library.impl("no_gradient", _raise_no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "narrows::no_gradient", lambda gradient, _operator: gradient.new_empty((), dtype=torch.float32), lib=_torch_library
)


class _NoGradient(torch.autograd.Function):
    """Links `output` to `sources` in the autograd graph. It changes no value and saves no tensor."""

    @staticmethod
    def forward(context: Any, output: Tensor, operator: str, *sources: Tensor) -> Tensor:
        context.operator = operator
        context.inputs = [(x.shape, x.dtype, x.device) for x in (output, *sources)]
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scalar = torch.ops.narrows.no_gradient(gradient, context.operator)
        output, *sources = (scalar.to(device, dtype).expand(shape) for shape, dtype, device in context.inputs)
        return output, None, *sources


def forbid_gradients(operator: str, outputs: Mapping[str, Tensor], sources: Sequence[Tensor]) -> None:
    """Makes a backward pass from the float `outputs` to `sources` raise. Integers end a gradient, as in torch."""
    for name, output in outputs.items():
        if not output.is_floating_point():
            continue
        if torch._C._are_functorch_transforms_active():  # Only torch.func.grad and its kin get here.
            raise _no_gradient(operator)
        try:
            _NoGradient.apply(output, operator, *sources)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise ValueError(
                f"{operator}: autograd cannot record a write to {name}, so call it under torch.no_grad(): {error}"
            ) from None


def refuse_tangents(operator: str, tensors: Sequence[Tensor]) -> None:
    """Forward-mode differentiation computes the derivative along with the result, so it is refused at once."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise _no_gradient(operator)
