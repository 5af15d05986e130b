"""Checks that imports and includes point one way: a layer uses only itself and the layers after it in these lists."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Names that share a rank may use each other in Python, and may not in C++. The package's own exports are "".
PYTHON_LAYERS = [
    {"__main__"},
    {"cli", "bench", "integrations"},
    {""},
    {"_hf"},
    {"nn"},
    {"checkpoint"},
    {"_ops"},
    {"_devices", "_native"},
]
# The packages in benchmarks/. Each may use narrows, and neither the other nor the command line.
BENCHMARK_PACKAGES = ("baselines", "report")
CXX_LAYERS = [{"ops"}, {"kernels"}, {"runtime"}, {"cpu", "cuda"}, {"formats"}, {"core"}]


def rank(layers: list[set[str]], name: str) -> int | None:
    return next((index for index, names in enumerate(layers) if name in names), None)


def python_imports(path: Path) -> Iterator[str]:
    """The full name of everything that a file imports."""
    package = path.relative_to(ROOT).parts[1:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def python_faults(path: Path) -> Iterator[str]:
    layer = path.relative_to(ROOT / "python/narrows").parts[0].removesuffix(".py").replace("__init__", "")
    own = rank(PYTHON_LAYERS, layer)
    if own is None:
        yield f"{layer} is not in the list of layers"
        return
    for name in python_imports(path):
        package, target, *_ = [*name.split("."), ""]
        if package in ("benchmarks", *BENCHMARK_PACKAGES):
            yield f"imports {name}, which is not in the wheel"
        if package == "narrows" and (rank(PYTHON_LAYERS, target) or rank(PYTHON_LAYERS, "") or 0) < own:
            yield f"imports {name}, from a higher layer"


def benchmark_faults(path: Path) -> Iterator[str]:
    others = [name for name in ("benchmarks", *BENCHMARK_PACKAGES, "narrows.cli") if name != path.parent.name]
    for name in python_imports(path):
        if f"{name}.".startswith(tuple(f"{other}." for other in others)):
            yield f"imports {name}, which a package in benchmarks/ may not use"


def include_fault(parts: tuple[str, ...], header: Path) -> str | None:
    """Why the file at `parts` may not include `header`, a path from the root."""
    if header.parts[0] == "include":
        return None
    if parts[0] != "src":
        return None if header.parts[0] == parts[0] else "only public headers are allowed here"
    if header.parts[0] != "src":
        return "the library cannot depend on it"
    layer, target = parts[1], header.parts[1]
    if layer == target:
        return (
            "another operator is called through its public header"
            if layer == "ops" and parts[2] != header.parts[2]
            else None
        )
    own, other = rank(CXX_LAYERS, layer), rank(CXX_LAYERS, target)
    return None if own is not None and other is not None and own < other else f"{layer} cannot use {target}"


def cxx_faults(path: Path) -> Iterator[str]:
    parts = path.relative_to(ROOT).parts
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(encoding="utf-8"), re.MULTILINE):
        candidates = ((folder / name).resolve() for folder in (path.parent, ROOT / "include", ROOT / "src"))
        header = next((candidate for candidate in candidates if candidate.is_file()), None)
        if header is not None:
            fault = include_fault(parts, header.relative_to(ROOT.resolve()))
        elif re.match(r"(torch|ATen|c10)/", name):
            fault = "no C++ code depends on torch"
        else:
            fault = "public headers use only the standard library" if parts[0] == "include" and "." in name else None
        if fault:
            yield f"includes {name}: {fault}"


def main() -> int:
    checks = [(path, python_faults) for path in ROOT.glob("python/narrows/**/*.py")]
    checks += [(path, benchmark_faults) for name in BENCHMARK_PACKAGES for path in ROOT.glob(f"benchmarks/{name}/*.py")]
    for folder in ("bindings", "examples", "include", "src"):
        checks += [
            (path, cxx_faults) for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")
        ]
    faults = [f"{path.relative_to(ROOT)}: {fault}" for path, check in checks for fault in check(path)]
    print("\n".join(sorted(faults)) or f"Imports point one way in {len(checks)} files.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
