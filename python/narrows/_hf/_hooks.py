"""Finds the user's code on a module, which any shortcut around the module's call would leave out."""

from torch import nn
from torch.nn.modules import module as torch_module


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's `forward`: a hook, or a `forward` set on the instance."""
    return bool(module._forward_hooks) or _is_intercepted(module)


def has_user_hooks(module: nn.Module) -> bool:
    """As `is_hooked`, but for narrows' own hook that adds a bias to a norm."""
    origins = (getattr(hook, "__module__", None) or "" for hook in module._forward_hooks.values())
    return _is_intercepted(module) or not all(origin.startswith("narrows.") for origin in origins)


def is_stock(function: object) -> bool:
    """Whether transformers defined a function and all it wraps. A user's wrapper may copy names, but not globals."""
    # Its `kernels` package wraps the modules that a kernel from the Hub may serve.
    is_own = str(getattr(function, "__globals__", {}).get("__name__")).startswith(("transformers.", "kernels."))
    return is_own and (not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__))


def _is_intercepted(module: nn.Module) -> bool:
    has_global_hooks = bool(torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks)
    return has_global_hooks or bool(module._forward_pre_hooks) or "forward" in vars(module)
