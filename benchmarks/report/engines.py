"""The table of what `python -m benchmarks.engines` recorded."""

import json
from collections import defaultdict
from pathlib import Path

from .summary import code, table

_MODELS = {"dense": "Qwen3-14B", "moe": "Qwen3-30B-A3B"}
_WORKS = {"decode_B1": "Decode, batch 1", "decode_B32": "32", "decode_B128": "128", "prefill_T4096": "Prefill of 4,096"}


def vllm_table(path: Path) -> str:
    """Speedups over vLLM's own method. A scheme for which it has none is left out."""
    results = json.loads(path.read_text(encoding="utf-8"))
    speedups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in results["rows"]:
        _, model, scheme, work = row["id"].split("/")
        if row["peers"]:
            speedups[model, scheme][work] = f"{min(row['peers'].values()) / row['us']:.2f}×"
    rows = (
        (_MODELS[model], code(scheme), *(cells.get(work, "") for work in _WORKS))
        for (model, scheme), cells in sorted(speedups.items())
    )
    setup = f"On an {results['device']}, with vLLM {results['versions']['vllm']}."
    return f"{table(('Layers of', 'Scheme', *_WORKS.values()), rows)}\n\n{setup}"
