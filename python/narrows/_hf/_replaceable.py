"""Finds what would go wrong if a quantized module took the place of a float one."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType

from torch import nn

# These hooks mean the same on the module that takes the place, and move to it.
CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# Methods that run while a model is built or loaded, and so see its float weights.
_SETUP_METHODS = re.compile(r"(^|_)(init|initialize|reset|resize|tie|load)(_|$)")
_ATTRIBUTE_OPCODES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


def is_customized(module: nn.Module) -> bool:
    """Whether a layer or a module of experts does more than its class in torch or transformers says."""
    return (
        _is_patched(module)
        or any(getattr(module, hooks) for hooks in _STATE_HOOKS)
        or any(type(parameter) is not nn.Parameter for parameter in module.parameters())
        or any(_is_patched(child) or has_call_hooks(child) for child in module.children())
    )


def tensor_names(module: nn.Module) -> set[str]:
    return {name for name, _ in [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]}


def has_call_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in CALL_HOOKS)


def _is_patched(module: nn.Module) -> bool:
    """Whether `forward` was replaced, on the instance or on its class."""
    forward = module.forward
    if not inspect.ismethod(forward) or forward.__self__ is not module:
        return True
    # transformers binds the `forward` of a kernel from the Hub, which computes the same, to the modules that it marks.
    if hasattr(module, "kernel_layer_name") and "forward" in vars(module) and forward.__qualname__.endswith(".forward"):
        return False
    return not getattr(forward, "__globals__", {}).get("__name__", "").startswith(("torch.", "transformers."))


@functools.cache
def layers_read_as_tensors(module_class: type) -> frozenset[str]:
    """Each `name` for which a method of the class evaluates `….name.weight`, other than for its shape or device.

    A quantized layer's weight is no tensor, so those layers have to stay float. Reading the bytecode finds them in the
    user's own modules too. A use that it misses, such as one through a variable, raises an error when the model runs.
    """
    bases = (base for base in module_class.__mro__ if not base.__module__.startswith(("torch.", "narrows.")))
    methods = (method for base in bases for name, method in vars(base).items() if not _SETUP_METHODS.search(name))
    functions = (getattr(method, "fget", None) or getattr(method, "__func__", method) for method in methods)
    unwrapped = (inspect.unwrap(function) for function in functions if inspect.isfunction(function))
    return frozenset(name for function in unwrapped for name in _weight_owners(getattr(function, "__code__", None)))


def _weight_owners(code: object) -> Iterator[str]:
    if not isinstance(code, CodeType):
        return
    for nested in code.co_consts:
        yield from _weight_owners(nested)
    if "weight" in code.co_names:
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        attributes = [step.argval if step.opname in _ATTRIBUTE_OPCODES else None for step in steps]
        for owner, attribute, use in zip(attributes, attributes[1:], attributes[2:], strict=False):
            if owner and attribute == "weight" and use not in ("shape", "device"):
                yield owner
