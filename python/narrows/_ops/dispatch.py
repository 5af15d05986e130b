"""Registers the operators with torch's dispatcher, and skips it for the calls in which it would change nothing."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
import tvm_ffi
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from narrows._native import check_optional_tensors, check_tensors
from narrows._ops.autograd import forbid_gradients, refuse_tangents

_Function = TypeVar("_Function", bound=Callable[..., Any])
_torch_library = torch.library.Library("narrows", "DEF")
_TENSOR_CHECKS = {"Tensor": check_tensors, "Optional[Tensor]": check_optional_tensors}


def traceable(
    schema: str, allocate: Callable[..., Any], *, internal: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """Registers a function as the torch operator `schema`, whose results `allocate` makes from the same arguments.

    The dispatcher costs more host time than the rest of a call. So a call skips it if all its tensors are plain, none
    needs a gradient, and no tracer, mode or transform is active. `internal` names the tensor arguments that narrows
    allocated itself, such as a packed weight, and that need no such check.

    `allocate` should give `new_empty` its sizes as separate arguments, since it parses a tuple of them more slowly.
    """
    return lambda function: _Operator(schema, function, allocate).entry_point(internal)  # type: ignore[return-value]


class _Operator:
    def __init__(self, schema: str, function: Callable[..., Any], allocate: Callable[..., Any]) -> None:
        self._function = function
        self._name = _torch_library.define(schema)
        self._overload = getattr(torch.ops.narrows, self._name).default
        self._parameters = self._overload._schema.arguments
        # Positions in the argument list: of all tensors, and of those that are written in place.
        self._tensors = [i for i, parameter in enumerate(self._parameters) if str(parameter.type) in _TENSOR_CHECKS]
        self._written = [i for i in self._tensors if self._parameters[i].is_write]
        _torch_library.impl(self._name, self._kernel, "CompositeExplicitAutograd")
        _torch_library.impl(self._name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(f"narrows::{self._name}", allocate, lib=_torch_library)

    def entry_point(self, internal: Collection[str]) -> Callable[..., Any]:
        """Every eager call runs this closure, so its checks are written out, and call no Python function."""
        function, overload, name = self._function, self._overload, self._name
        checked = [i for i in self._tensors if self._parameters[i].name not in internal]
        written = [i for i in self._written if i in checked]

        def call(*arguments: Any) -> Any:
            if is_dynamo_compiling():
                if forward_ad._current_level >= 0:
                    # Compiled code drops tangents unseen. This sends the caller back to eager mode, which sees them.
                    raise RuntimeError(f"narrows.{name} cannot be compiled under forward-mode differentiation")
                return overload(*arguments)
            if (
                _is_torch_function_mode_enabled()
                or _len_torch_dispatch_stack()
                or _is_tracing()
                or _are_functorch_transforms_active()
                or forward_ad._current_level >= 0
            ):
                return self._dispatch(arguments)
            records_gradients = is_grad_enabled()
            for position in checked:
                # The conjugate bit needs no check: only complex tensors have it, and the library refuses those.
                x = arguments[position]
                if x is not None and (
                    (type(x) is not Tensor and type(x) is not Parameter)
                    or x.is_neg()
                    or x._is_zerotensor()
                    or (records_gradients and x.requires_grad)
                ):
                    return self._dispatch(arguments)
            try:
                results = function(*arguments)
            except Exception:
                self._check([_to_torch(x) for x in arguments])  # Only a failed call pays for a better message.
                raise
            for position in written:
                if arguments[position] is not None:
                    _increment_version((arguments[position],))
            return results

        return call

    def _check(self, arguments: Sequence[Any]) -> None:
        for position in self._tensors:
            parameter, argument = self._parameters[position], arguments[position]
            if not isinstance(argument, torch.fx.Proxy):
                _TENSOR_CHECKS[str(parameter.type)](**{parameter.name: argument})

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        arguments = [_to_torch(argument) for argument in arguments]
        self._check(arguments)
        for name, target in self._targets(arguments).items():
            # torch's fallback for negated views can write back only an argument that the operator also returns.
            if isinstance(target, Tensor) and (target.is_neg() or target._is_zerotensor()):
                raise ValueError(f"{self._name}: {name} is written in place, so it cannot be a lazy view: clone it")
        return self._overload(*arguments)

    def _targets(self, arguments: Sequence[Any]) -> dict[str, Tensor]:
        """The tensors that the call writes in place, by name."""
        return {self._parameters[i].name: arguments[i] for i in self._written if arguments[i] is not None}

    def _kernel(self, *arguments: Any) -> Any:
        results = self._function(*arguments)
        _increment_version(self._targets(arguments).values())
        return results

    def _autograd_kernel(self, keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
        tensors, targets = [arguments[i] for i in self._tensors if arguments[i] is not None], self._targets(arguments)
        refuse_tangents(self._name, tensors)
        sources = [x for x in tensors if x.requires_grad] if is_grad_enabled() else []
        if sources:
            forbid_gradients(self._name, targets, sources)
        with torch._C._AutoDispatchBelowAutograd():
            results = self._overload.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)
        # A subclass that wraps other tensors has a version counter of its own, which the kernel never sees.
        _increment_version(targets.values())
        if sources and results is not None:
            outputs = [results] if isinstance(results, Tensor) else results
            forbid_gradients(self._name, {f"result {i}": output for i, output in enumerate(outputs)}, sources)
        return results


def _to_torch(argument: Any) -> Any:
    """Weights and plans pass eager calls what the library reads without converting it, which torch does not take."""
    if isinstance(argument, tvm_ffi.Tensor):
        return torch.from_dlpack(argument)
    return tuple(argument) if isinstance(argument, tvm_ffi.Shape) else argument


def check_traceable_targets(name: str, target: Tensor, other_name: str, other: Tensor | None) -> None:
    """Refuses to trace writes through two such views, in one of which torch 2.11's Inductor leaves garbage."""
    if other is not None and other.dtype != target.dtype and other.untyped_storage() is target.untyped_storage():
        raise ValueError(
            f"under torch.compile, {name} and {other_name} cannot be views of one buffer with different types: "
            "allocate them apart, or make this call outside the compiled function"
        )


def load_time_tensor(name: str, tensor: Tensor) -> Tensor:
    """`tensor` with its values in its memory, for a function that makes a weight and so is no torch operator."""
    check_tensors(**{name: tensor})
    if is_dynamo_compiling():  # The library's call breaks the graph, and then runs on real tensors.
        return tensor.resolve_neg()
    if _is_tracing() or _is_recorded_by_make_fx():
        raise ValueError(f"a weight cannot be made while tracing, as the trace would keep this {name}: make it before")
    if torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python):
        raise ValueError(f"{name} must be a plain tensor, got a {type(tensor).__name__}")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise ValueError(f"{name} must be a plain tensor, got one from inside a torch.func transform")
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg()


def optional_load_time_tensors(**tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else load_time_tensor(name, tensor) for name, tensor in tensors.items()]


def _is_recorded_by_make_fx() -> bool:
    """Also true under torch.export, which traces with it."""
    key = torch._C._TorchDispatchModeKey.PROXY
    return torch._C._get_dispatch_mode(key) is not None or torch._ops._get_dispatch_mode_pre_dispatch(key) is not None
