"""`python -m benchmarks.engines.deepseek benchmarks/vllm.json` times stock vLLM and narrows on each model."""

import sys
from collections.abc import Iterator
from pathlib import Path

from ..driver import Checkpoint, make_parser, run
from ..results import Variant
from . import results
from .models import CONFIGS


def checkpoints(models: list[str], folder: Path) -> Iterator[Checkpoint]:
    for model in models:
        path = folder / model
        starts = {Variant(model, method): (path, model, method) for method in (results.STOCK, results.OURS)}
        yield Checkpoint(path, (CONFIGS[model], "cuda"), starts)


if __name__ == "__main__":
    arguments = make_parser(__package__, __doc__, list(CONFIGS)).parse_args()
    sys.exit(run(__package__, arguments, lambda folder: checkpoints(arguments.models, folder), results))
