"""The public Python surface is frozen. Running this file prints it, in the form of public_api.txt."""

import inspect
import pickle
from pathlib import Path

import torch

import narrows


def parameters(function):
    """With their order, kinds and defaults."""
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name[0] != "_"]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def describe(path, thing):
    if not callable(thing):
        yield path
        return
    yield path + parameters(thing)
    own_classes = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("narrows")]
    names = {name for base in own_classes for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(name for name in names if not name.startswith("_")):
        yield from describe(f"{path}.{name}", getattr(thing, name, None))


def surface():
    for module in (narrows, narrows.nn):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_names_and_signatures():
    """A line may be added, or gain a keyword-only option. Any other change breaks users."""
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    packages = {"bench", "checkpoint", "cli", "integrations", "integrations.vllm", "nn"}
    folder = Path(narrows.__file__).parent
    paths = (path.relative_to(folder).with_suffix("").parts for path in folder.rglob("*.py"))
    modules = {".".join(parts).removesuffix(".__init__") for parts in paths}
    assert {name for name in modules if "._" not in f".{name}"} == packages
    for module in (narrows, narrows.nn):
        assert {name for name in vars(module) if not name.startswith("_")} - packages <= set(module.__all__)


def test_pickles_keep_the_name_of_their_loader():
    weight = narrows.quantize_weight(torch.ones(1, 1), "w8a8_dynamic")
    assert b"narrows._ops.weight\n_repack" in pickle.dumps(weight, protocol=2)


if __name__ == "__main__":
    print("\n".join(surface()))
