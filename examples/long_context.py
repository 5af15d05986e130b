"""Runs five DeepSeek V4.1 attention layers with random weights over a long prompt, and then decodes.

A GPU gets V4.1-Flash's widths and 131,072 tokens. The CPU gets narrower layers and 2,048 tokens.
"""

import argparse
import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from narrows.nn import DeepseekV41Attention, DeepseekV41Cache, DeepseekV41Config

ROLES = ["window only", "source, ratio 2", "source, ratio 1", "re-index", "reuse"]
STAGES = {
    "projections": ("wq_a", "q_norm", "wq_b", "wkv", "wo_a", "wo_b"),
    "compressor": ("compressor",),
    "indexer": ("indexer",),
}
CONFIG = DeepseekV41Config(
    compress_ratios=[0, 2, 1, 1, 1], kv_source_layers=[1, 2], index_source_layers=[1, 2, 3], candidate_source_layer=2
)
NARROW = dataclasses.replace(
    CONFIG, dim=256, n_heads=8, q_lora_rank=64, o_lora_rank=32, index_topk=64, candidate_topk_blocks=32
)
DECODE_STEPS = 16


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_prefill(
    layers: list[DeepseekV41Attention], cache: DeepseekV41Cache, chunk: Tensor, tokens: int
) -> dict[tuple[str, str], float]:
    """The seconds of each role and stage. Every chunk of the prompt is the same random rows, shuffled."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)

    def clock(key: tuple[str, str], sign: int, *_: object) -> None:
        seconds[key] += sign * now(chunk.device)

    hooks = []
    for role, layer in zip(ROLES, layers, strict=True):
        parts = [(stage, getattr(layer, name)) for stage, names in STAGES.items() for name in names]
        for stage, module in [*parts, ("total", layer)]:
            if module is not None:
                hooks.append(module.register_forward_pre_hook(partial(clock, (role, stage), -1)))
                hooks.append(module.register_forward_hook(partial(clock, (role, stage), 1)))
    for start in range(0, tokens, len(chunk)):
        x = chunk[torch.randperm(min(len(chunk), tokens - start), device=chunk.device)]
        cache.begin_step([len(x)])
        forward(layers, cache, x)
    for hook in hooks:
        hook.remove()
    return seconds


def time_decode(layers: list[DeepseekV41Attention], cache: DeepseekV41Cache, x: Tensor) -> float:
    """The median seconds of a step, which a GPU replays from a CUDA graph."""
    run: Callable[[], object] = partial(forward, layers, cache, x)
    if x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        cache.begin_step([0])
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    seconds = []
    for _ in range(DECODE_STEPS):
        start = now(x.device)
        cache.begin_step([1])
        run()
        seconds.append(now(x.device) - start)
    return statistics.median(seconds)


def forward(layers: list[DeepseekV41Attention], cache: DeepseekV41Cache, x: Tensor) -> Tensor:
    for layer in layers:
        x = x + layer(x, cache)
    return x


def print_stages(seconds: dict[tuple[str, str], float]) -> None:
    print(f"{'Prefill, ms':16}" + "".join(f"{stage:>13}" for stage in [*STAGES, "attention", "total"]))
    for role in ROLES:
        stages, total = [seconds[role, stage] for stage in STAGES], seconds[role, "total"]
        print(f"{role:16}" + "".join(f"{1e3 * value:13.1f}" for value in [*stages, total - sum(stages), total]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="the length of the prompt")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    config, tokens, chunk_rows = (CONFIG, 131_072, 4096) if device.type == "cuda" else (NARROW, 2048, 512)
    tokens = tokens if arguments.tokens is None else arguments.tokens
    if tokens < 1:
        parser.error(f"--tokens must be positive, got {tokens}")

    with device:
        layers = [DeepseekV41Attention(config, number) for number in range(len(ROLES))]
        cache = DeepseekV41Cache(config, 1, tokens + DECODE_STEPS, max_step_rows=chunk_rows)
        chunk = torch.randn(min(chunk_rows, tokens), config.dim, dtype=torch.bfloat16)
    time_prefill(layers, cache, chunk, len(chunk))  # The first calls load kernels.
    cache.release(0)

    print(f"{tokens:,} tokens on {device}, in chunks of {len(chunk):,}, with {config.n_heads} heads\n")
    print_stages(time_prefill(layers, cache, chunk, tokens))
    print(f"\nDecode: {1e3 * time_decode(layers, cache, chunk[:1]):.2f} ms a step for the {len(layers)} layers")
    print(f"Cache: {cache.bytes_per_token:.0f} bytes a token, besides the windows")


if __name__ == "__main__":
    main()
