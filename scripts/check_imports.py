"""Checks the rules of docs/architecture.md on who may use what.

Imports and includes point one way, and form no circle. Hopper's primitives, inline PTX and the names of particular
schemes each stay in their own files.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# A layer uses only itself and those after it. Names that share a rank may use each other in Python, and may not in C++.
# The package's own exports are "".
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
# The packages in benchmarks/. Each may use narrows, and neither another of them nor the command line.
BENCHMARK_PACKAGES = ("baselines", "engines", "report")
CXX_LAYERS = [{"ops"}, {"kernels"}, {"runtime"}, {"cpu", "cuda"}, {"formats"}, {"core"}]

SCHEME_NAME = r"'(w\da\d+(_[a-z]+)?|fp8_per_[a-z]+|fp8_block\d*|mxfp4_fp8)'"
NO_PARTICULAR_SCHEME = "read the descriptor's fields, and name no particular scheme or format"

# What a line must not match, the files that may, and the reason.
CXX_RULES = [
    (
        r'#include "(cuda/sm90/|kernels/gemm/sm90/.*\.cuh)',
        r".*\bsm90\b.*",
        "only sm90 files use this",
    ),
    (
        r'\basm( volatile)?\(\s*("[^"]|$)',
        r"src/(cuda|cpu/isa)/.*|src/formats/floats\.h",
        "inline PTX belongs in src/cuda",
    ),
    (
        r"\b(Scheme|WeightFormat)::k",
        r"include/narrows/weight\.h|src/formats/schemes\.(h|cpp)|src/kernels/gemm/\w+/formats/.*|examples/.*",
        NO_PARTICULAR_SCHEME,
    ),
]


def rank(layers: list[set[str]], name: str) -> int | None:
    return next((index for index, names in enumerate(layers) if name in names), None)


def python_imports(path: Path) -> Iterator[str]:
    """The full name of everything that a file imports, inside functions too."""
    package = path.relative_to(ROOT).parts[1:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def python_file(name: str, folder: str = "python") -> Path | None:
    """The file of ours that defines the module or the module's member `name`."""
    stem = ROOT.joinpath(folder, *name.split("."))
    candidates = (path for base in (stem, stem.parent) for path in (base.with_suffix(".py"), base / "__init__.py"))
    return next((path for path in candidates if path.is_file()), None)


def python_faults(path: Path, uses: set[Path]) -> Iterator[str]:
    layer = path.relative_to(ROOT / "python/narrows").parts[0].removesuffix(".py").replace("__init__", "")
    own = rank(PYTHON_LAYERS, layer)
    if own is None:
        yield f"{layer} is not in the list of layers"
        return
    for name in python_imports(path):
        package, target, *_ = [*name.split("."), ""]
        if package == "transformers" and own > (rank(PYTHON_LAYERS, "_hf") or 0):
            yield f"imports {name}, which only _hf and the layers above it may"
        if package in ("benchmarks", *BENCHMARK_PACKAGES):
            yield f"imports {name}, which is not in the wheel"
        if package != "narrows":
            continue
        if (rank(PYTHON_LAYERS, target) or rank(PYTHON_LAYERS, "") or 0) < own:
            yield f"imports {name}, from a higher layer"
        uses.update(filter(None, [python_file(name)]))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Compare) and re.search(SCHEME_NAME, text := ast.unparse(node)):
            yield f"{text}: {NO_PARTICULAR_SCHEME}"


def benchmark_faults(path: Path, uses: set[Path]) -> Iterator[str]:
    others = [name for name in ("benchmarks", *BENCHMARK_PACKAGES, "narrows.cli") if name != path.parent.name]
    for name in python_imports(path):
        if f"{name}.".startswith(tuple(f"{other}." for other in others)):
            yield f"imports {name}, which a package in benchmarks/ may not use"
        uses.update(filter(None, [python_file(name, "benchmarks")]))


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
        is_other_operator = layer == "ops" and parts[2] != header.parts[2]
        return "another operator is called through its public header" if is_other_operator else None
    own, other = rank(CXX_LAYERS, layer), rank(CXX_LAYERS, target)
    return None if own is not None and other is not None and own < other else f"{layer} cannot use {target}"


def cxx_faults(path: Path, uses: set[Path]) -> Iterator[str]:
    relative, text = path.relative_to(ROOT), path.read_text(encoding="utf-8")
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        candidates = ((folder / name).resolve() for folder in (path.parent, ROOT / "include", ROOT / "src"))
        header = next((candidate for candidate in candidates if candidate.is_file()), None)
        if header is not None:
            uses.add(header)
            fault = include_fault(relative.parts, header.relative_to(ROOT))
        elif re.match(r"(torch|ATen|c10)/", name):
            fault = "no C++ code depends on torch"
        else:
            is_foreign = relative.parts[0] == "include" and "." in name
            fault = "public headers use only the standard library" if is_foreign else None
        if fault:
            yield f"includes {name}: {fault}"
    for pattern, allowed, reason in CXX_RULES:
        if not re.fullmatch(allowed, relative.as_posix()):
            yield from (f"{line.strip()}: {reason}" for line in text.splitlines() if re.search(pattern, line))


def circle(graph: dict[Path, set[Path]]) -> list[Path]:
    """Files that use each other in a circle, or none."""
    try:
        graphlib.TopologicalSorter({path: uses - {path} for path, uses in graph.items()}).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def main() -> int:
    checks = [(path, python_faults) for path in ROOT.glob("python/narrows/**/*.py")]
    checks += [(path, benchmark_faults) for name in BENCHMARK_PACKAGES for path in ROOT.glob(f"benchmarks/{name}/*.py")]
    for folder in ("bindings", "examples", "include", "src"):
        checks += [
            (path, cxx_faults) for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")
        ]
    graph: dict[Path, set[Path]] = {path: set() for path, _ in checks}
    faults = sorted(
        f"{path.relative_to(ROOT)}: {fault}" for path, check in checks for fault in check(path, graph[path])
    )
    if files := circle(graph):
        faults.append("a circle: " + " uses ".join(str(path.relative_to(ROOT)) for path in files))
    print("\n".join(faults) or f"Imports point one way in {len(checks)} files, with no circle.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
