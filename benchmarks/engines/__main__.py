"""`python -m benchmarks.engines benchmarks/vllm.json` times Qwen3 in narrows' schemes and in vLLM's own methods."""

import sys
from collections.abc import Iterator
from pathlib import Path

from . import results
from .driver import Checkpoint, make_parser, run
from .models import CONFIGS
from .results import FLOAT, PEERS, USUAL_SCHEMES, Variant


def checkpoints(models: list[str], schemes: list[str], folder: Path) -> Iterator[Checkpoint]:
    methods = [FLOAT, *schemes, *filter(None, map(PEERS.get, schemes))]
    variants = [Variant(model, method) for method in methods for model in models]
    for model, codes in dict.fromkeys(variant.checkpoint for variant in variants):
        path, config = folder / (f"{model}-{codes}" if codes else model), CONFIGS[model]
        starts = {each: (path, config, each.options) for each in variants if each.checkpoint == (model, codes)}
        yield Checkpoint(path, (config, codes, "cuda"), starts)


if __name__ == "__main__":
    parser = make_parser(__package__, __doc__, list(CONFIGS))
    parser.add_argument("--schemes", nargs="+", choices=PEERS, default=USUAL_SCHEMES)
    arguments = parser.parse_args()
    sys.exit(run(__package__, arguments, lambda path: checkpoints(arguments.models, arguments.schemes, path), results))
