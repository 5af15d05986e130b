"""The engines that are compared, and the rows that their measurements give."""

import math
from typing import Any, NamedTuple

# The engine whose log-probabilities the others are compared with.
FLOAT = "bfloat16"
# vLLM's own method of the same width as each scheme. It has no W4A8 with int8 activations on Hopper.
PEERS = {"fp8_per_tensor": "vllm_fp8", "w8a8_dynamic": "vllm_int8", "w4a8_dynamic": None, "w4a16": "vllm_w4a16"}
USUAL_SCHEMES = ("fp8_per_tensor", "w8a8_dynamic")
# The engines that load a quantized checkpoint, and its format. The others quantize a float one as they load.
_STORED = {"vllm_int8": "int8", "w4a16": "int4", "vllm_w4a16": "int4"}
_OPTIONS: dict[str, dict[str, Any]] = {FLOAT: {"enforce_eager": True}, "vllm_fp8": {"quantization": "fp8"}}
# How much further from bfloat16's than the peer's our log-probabilities may be.
_ERROR_RATIO = 1.15


class Variant(NamedTuple):
    model: str
    # A scheme of narrows, a peer, or FLOAT.
    method: str

    def __str__(self) -> str:
        return f"{self.model}-{self.method}"

    @property
    def checkpoint(self) -> tuple[str, str | None]:
        """The model, and the type of its codes if it is stored quantized."""
        return self.model, _STORED.get(self.method)

    @property
    def options(self) -> dict[str, Any]:
        if self.method in PEERS:
            options = {} if self.method in _STORED else {"scheme": self.method}
            return {"quantization": "narrows", "additional_config": {"narrows": options}}
        return _OPTIONS.get(self.method, {})


def make_rows(
    times: dict[Variant, dict[str, dict[str, float]]], log_probabilities: dict[Variant, dict[str, list[float]]]
) -> list[dict[str, Any]]:
    """One for each case of each of our engines, if the engines that it is compared with ran too."""
    rows = []
    for ours in (variant for variant in times if variant.method in PEERS):
        exact, peer = Variant(ours.model, FLOAT), PEERS[ours.method]
        peers = [] if peer is None else [Variant(ours.model, peer)]
        for case, timing in times[ours].items() if exact in log_probabilities and times.keys() >= {*peers} else ():
            phase = case.partition("_")[0]
            want = log_probabilities[exact][phase]
            errors = {each: rms_error(log_probabilities[each][phase], want) for each in (ours, *peers)}
            rows.append(
                {
                    "id": f"vllm/{ours.model}/{ours.method}/{case}",
                    "us": round(timing["us"], 1),
                    "peers": {each.method: round(times[each][case]["us"], 1) for each in peers},
                    "wall_us": {each.method: round(times[each][case]["wall_us"]) for each in (ours, *peers)},
                    "positions": len(want),
                    "error": round(errors[ours], 5),
                    "peer_errors": {each.method: round(errors[each], 5) for each in peers},
                }
            )
    return rows


def is_accurate(row: dict[str, Any]) -> bool:
    limits = [_ERROR_RATIO * error for error in row["peer_errors"].values()]
    return math.isfinite(row["error"]) and all(row["error"] <= limit for limit in limits)


def describe(row: dict[str, Any]) -> str:
    text = f"{row['id']:42} {row['us']:9.1f} us, error {row['error']:.4f}"
    for peer, us in row["peers"].items():
        text += f"; {peer} {us:9.1f} us, {us / row['us']:.3f}x, error {row['peer_errors'][peer]:.4f}"
    return text if is_accurate(row) else f"{text}; TOO INACCURATE, left out"


def rms_error(got: list[float], want: list[float]) -> float:
    return math.dist(got, want) / math.sqrt(len(want))
