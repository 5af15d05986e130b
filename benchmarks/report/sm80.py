"""The table of the sm80 kernel family's speed, as a share of the sm90 family's."""

import re
from pathlib import Path
from statistics import geometric_mean

from .families import read_cases
from .summary import code, table

_DECODE_TOKENS = "(1|16|64|128)"
# A case belongs to the first group whose pattern matches the start of its id.
_GROUPS = {
    "Linear, decode": f"linear/.*/M{_DECODE_TOKENS}_",
    "Linear, prefill": "linear/.*/M",
    "Experts, decode": f"fused_moe/.*T{_DECODE_TOKENS}$",
    "Experts, prefill": "fused_moe/",
    "Indexer, decode": r"indexer_topk/.*_B\d",
    "Indexer, prefill": "indexer_topk/",
    "Sparse attention, decode": r"sparse_mla/.*/H(64|128)_B\d",
    "Sparse attention, prefill": "sparse_mla/bf16/",
    "Sparse attention, few heads": "sparse_mla/",
    "MLA preprocessing": "mla_preprocess/",
}


def sm80_table(sm80: Path, sm90: Path) -> str:
    hopper = {case.id: case.us for case in read_cases(sm90)[1]}
    shares: dict[str, dict[str, float]] = {name: {} for name in _GROUPS}
    for case in read_cases(sm80)[1]:
        name = next((name for name, pattern in _GROUPS.items() if re.match(pattern, case.id)), None)
        if name is not None and case.id in hopper:
            shares[name][case.id] = hopper[case.id] / case.us
    rows = []
    for name, cases in shares.items():
        if cases:
            worst = min(cases, key=cases.__getitem__)
            mean = geometric_mean(cases.values())
            rows.append((name, str(len(cases)), f"{mean:.2f}", f"{cases[worst]:.2f} at {code(worst)}"))
    return table(("Operator", "Cases", "Geometric mean", "Worst"), rows)
