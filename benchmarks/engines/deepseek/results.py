"""The rows that the engines' measurements give."""

from typing import Any

from ..results import Variant, rms_error

STOCK, OURS = "vllm", "narrows"
SHARD = "v32_shard"
# The runs of an engine, beside those with a planted fault.
USUAL, OTHER_CHUNK = "usual", "other_chunk"
# Of stock vLLM's distance from itself. Its two runs round many values alike, which narrows rounds in its own way.
_LIMIT_RATIO = 2


def make_rows(
    times: dict[Variant, dict[str, dict[str, float]]], scores: dict[Variant, dict[str, dict[str, list[float]]]]
) -> list[dict[str, Any]]:
    rows = []
    for ours in (variant for variant in times if variant.method == OURS):
        stock = Variant(ours.model, STOCK)
        for case, timing in sorted(times[ours].items()) if stock in times else ():
            phase = case.partition("_")[0]
            want = scores[stock][USUAL][phase]
            errors = {name: round(rms_error(run[phase], want), 5) for name, run in scores[ours].items()}
            spread = rms_error(scores[stock][OTHER_CHUNK][phase], want)
            rows.append(
                {
                    "id": f"vllm/{ours.model}/{case}",
                    "us": round(timing["us"], 1),
                    "peers": {STOCK: round(times[stock][case]["us"], 1)},
                    "wall_us": {each.method: round(times[each][case]["wall_us"]) for each in (ours, stock)},
                    "positions": len(want),
                    "error": errors.pop(USUAL),
                    "peer_errors": {STOCK: round(spread, 5)},
                    "limit": round(_LIMIT_RATIO * spread, 5),
                    "fault_errors": errors,
                }
            )
    return rows


def is_accurate(row: dict[str, Any]) -> bool:
    """A limit that a fault stays within shows nothing."""
    return bool(row["error"] <= row["limit"] < min(row["fault_errors"].values()))


def describe(row: dict[str, Any]) -> str:
    stock, faults = row["peers"][STOCK], ", ".join(f"{name} {x:.4f}" for name, x in row["fault_errors"].items())
    text = f"{row['id']:30} {row['us']:9.1f} us; vLLM {stock:9.1f} us, {stock / row['us']:.3f}x; "
    text += f"error {row['error']:.4f}, limit {row['limit']:.4f}, {faults}"
    return text if is_accurate(row) else f"{text}; NOT SHOWN TO AGREE, left out"
