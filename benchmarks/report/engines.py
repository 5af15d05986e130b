"""The tables of what `benchmarks.engines` and `benchmarks.engines.deepseek` recorded."""

import json
from collections import defaultdict
from pathlib import Path

from .summary import code, table

_MODELS = {"dense": "Qwen3-14B", "moe": "Qwen3-30B-A3B"}
_WORKS = {"decode_B1": "Decode, batch 1", "decode_B32": "32", "decode_B128": "128", "prefill_T4096": "Prefill of 4,096"}
_SPARSE_MODELS = {"v32": "DeepSeek V3.2", "v4": "DeepSeek V4", "v41": "DeepSeek V4.1"}
_SPARSE_WORKS = {"decode_B1": "Decode, batch 1", "decode_B32": "32", "prefill_T8192": "Prefill of 8,192"}


def vllm_table(path: Path) -> str:
    """Speedups over vLLM's own method. A scheme for which it has none is left out."""
    results = json.loads(path.read_text(encoding="utf-8"))
    speedups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for row in results["rows"]:
        _, model, *scheme, work = row["id"].split("/")
        if row["peers"]:
            key = (model.removesuffix("_shard"), *scheme)
            speedups[key][work] = f"{min(row['peers'].values()) / row['us']:.2f}×"

    def cells(key: tuple[str, ...], works: dict[str, str]) -> list[str]:
        return [speedups[key].get(work, "") for work in works]

    rows = [(_MODELS[key[0]], code(key[1]), *cells(key, _WORKS)) for key in sorted(speedups) if key[0] in _MODELS]
    parts = [table(("Layers of", "Scheme", *_WORKS.values()), rows)]
    sparse = [(name, *cells((key,), _SPARSE_WORKS)) for key, name in _SPARSE_MODELS.items() if (key,) in speedups]
    if sparse:
        parts.append(table(("One of 8 ranks, at 32K of context", *_SPARSE_WORKS.values()), sparse))
    return "\n\n".join([*parts, f"On an {results['device']}, with vLLM {results['versions']['vllm']}."])
