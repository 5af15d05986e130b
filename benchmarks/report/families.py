"""Recorded cases, in families that are each compared with their cases' fastest baselines."""

import re
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from narrows.bench._results import read_results

_DECODE, _PREFILL = "/M(1|16|64|128)_", "/M(512|4096)_"
# A case belongs to the first family whose pattern matches the start of its id.
_FAMILIES = {
    "Linear, INT8, decode": f"linear/w8a8_dynamic{_DECODE}",
    "Linear, INT8, prefill": f"linear/w8a8_dynamic{_PREFILL}",
    "Linear, FP8, decode": f"linear/fp8_per_[a-z]+{_DECODE}",
    "Linear, FP8, prefill": f"linear/fp8_per_[a-z]+{_PREFILL}",
    "Linear, FP8 blocks, decode": f"linear/fp8_block{_DECODE}",
    "Linear, FP8 blocks, prefill": f"linear/fp8_block{_PREFILL}",
    "Linear, FP8 blocks of 32, decode": f"linear/fp8_block32{_DECODE}",
    "Linear, FP8 blocks of 32, prefill": f"linear/fp8_block32{_PREFILL}",
    "Linear, W4A8, decode": f"linear/w4a8_dynamic{_DECODE}",
    "Linear, W4A8, prefill": f"linear/w4a8_dynamic{_PREFILL}",
    "Linear, W4A8 with float scales, decode": f"linear/w4a8_float_groups{_DECODE}",
    "Linear, W4A8 with float scales, prefill": f"linear/w4a8_float_groups{_PREFILL}",
    "Linear, W4A16, decode": f"linear/w4a16{_DECODE}",
    "Linear, W4A16, prefill": f"linear/w4a16{_PREFILL}",
    "Linear, FP4, decode": f"linear/(nvfp4|mxfp4|mxfp4_fp8){_DECODE}",
    "Linear, FP4, prefill": f"linear/(nvfp4|mxfp4|mxfp4_fp8){_PREFILL}",
    "Experts, 8 bits": "fused_moe/(w8a8|fp8)",
    "Experts, W4A8": "fused_moe/w4a8",
    "Experts, MXFP4": "fused_moe/mxfp4",
    "Experts, W4A16": "fused_moe/w4a16",
    "Indexer, decode": r"indexer_topk/(int8|fp8|mxfp4)/.*_B\d",
    "Indexer, prefill": r"indexer_topk/(int8|fp8|mxfp4)/.*_Q\d",
    "Indexer, within candidates": "indexer_topk/mxfp4_consumer",
    "Sparse attention, prefill": r"sparse_mla/bf16/.*_Q\d",
    "Sparse attention, decode": "sparse_mla/.*/H(64|128)_",
    "Sparse attention, few heads": "sparse_mla/",
    "MLA preprocessing": "mla_preprocess/",
    "Quantization and layouts": "(quantize|dequantize|to_nz|from_nz)/",
    "Fused quantization": "(rms_norm|gated)_quantize/",
    "Caches and compression": "(rope|write_cache|read_cache|compress_kv)/",
    "Routing and indices": "(moe_route|prepare_indices)/",
    "Engram": "engram_",
    "Hyper-connections": "hc_",
    "Whole model, decode": "model/.*/decode",
    "Whole model, prefill": "model/.*/prefill",
}
# The families whose baselines do other work than narrows, and how it differs.
_PARTS_OF_MOE = "the baselines neither sort the tokens nor sum their experts, and some run only the two GEMMs"
_COARSER_BLOCKS = "most baselines have blocks of 128 × 128"
_UNLIKE_WORK = {
    "Linear, FP8 blocks of 32, decode": _COARSER_BLOCKS,
    "Linear, FP8 blocks of 32, prefill": _COARSER_BLOCKS,
    "Experts, 8 bits": _PARTS_OF_MOE,
    "Experts, W4A8": _PARTS_OF_MOE,
    "Experts, MXFP4": _PARTS_OF_MOE,
    "Experts, W4A16": _PARTS_OF_MOE,
    "Indexer, decode": "the baselines read FP8 keys, which are twice the bytes of our MXFP4 ones",
    "Indexer, within candidates": "the baselines search all keys, and narrows only the candidates",
    "Sparse attention, decode": "FlashMLA has no V4.1 caches on Hopper, and reads the larger ones of V4 in their place",
    "Sparse attention, few heads": "FlashMLA computes 64 heads, its minimum",
}
_UNLIKE_MARK = "†"


class Recorded(NamedTuple):
    """A case of a results file."""

    id: str
    us: float
    roofline_us: float | None
    baselines: dict[str, float]

    @property
    def fastest_baseline(self) -> str:
        return min(self.baselines, key=self.baselines.__getitem__)

    @property
    def speedup(self) -> float:
        return self.baselines[self.fastest_baseline] / self.us


class Family(NamedTuple):
    """Its cases all have baselines, and go from the worst to the best."""

    name: str
    cases: list[Recorded]

    @property
    def unlike_work(self) -> str | None:
        if all(name.startswith("torch_widened") for name in self.fastest_baselines):
            return "no other library's kernel was timed, only the formula in eager torch"
        return _UNLIKE_WORK.get(self.name)

    @property
    def label(self) -> str:
        """The name, marked if `notes` has something to say about it."""
        return f"{self.name} {_UNLIKE_MARK}" if self.unlike_work else self.name

    @property
    def mean(self) -> float:
        return geometric_mean(case.speedup for case in self.cases)

    @property
    def fastest_baselines(self) -> Counter[str]:
        return Counter(case.fastest_baseline for case in self.cases)


def read_cases(path: Path) -> tuple[str, list[Recorded]]:
    """The device's name and its cases."""
    content = read_results(path)
    return content["device"], [_recorded(path, fields) for fields in content["rows"]]


def _recorded(path: Path, fields: dict[str, Any]) -> Recorded:
    case = Recorded(fields["id"], fields.get("us", 0), fields.get("floor_us"), fields.get("peers", {}))
    times = [case.us, case.roofline_us or 1, *case.baselines.values()] if isinstance(case.baselines, dict) else [0]
    if not all(isinstance(us, int | float) and us > 0 for us in times):
        raise ValueError(f"bench: {path} is not a results file: the times of {case.id} must be positive numbers")
    return case


def group(cases: list[Recorded]) -> list[Family]:
    """The families that have any of these cases."""
    members: dict[str | None, list[Recorded]] = {}
    for case in sorted((case for case in cases if case.baselines), key=lambda case: case.speedup):
        name = next((name for name, pattern in _FAMILIES.items() if re.match(pattern, case.id)), None)
        members.setdefault(name, []).append(case)
    return [Family(name, members[name]) for name in _FAMILIES if name in members]


def notes(families: list[Family]) -> list[str]:
    """A sentence for each way in which these families compare unlike work."""
    names: dict[str, list[str]] = {}
    for family in families:
        if family.unlike_work:
            names.setdefault(family.unlike_work, []).append(family.name)
    return [f"{_UNLIKE_MARK} Unlike work in {'; '.join(each)}: {how}." for how, each in names.items()]
