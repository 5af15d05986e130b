"""Engram, V4.1's n-gram memory. Its tables are read on the host, before each step, and only their rows reach a GPU."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from narrows._hf.models.deepseek_v4._architecture import Architecture, EngramSizes
from narrows._hf.models.deepseek_v4._layout import Weights
from narrows._hf.models.deepseek_v4._projections import JoinedLinear, frozen
from narrows._ops.engram import engram_gate, engram_hash, engram_lookup

_SEED_PER_LAYER = 10007


def bucket_sizes(sizes: EngramSizes) -> Tensor:
    """Consecutive primes, which run on from one layer to the next. Raises ValueError unless they fill the tables."""
    numbers = itertools.count(max(sizes.buckets, 2))
    primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    by_layer = []
    for layer, rows in sizes.rows.items():
        by_layer.append(list(itertools.islice(primes, sizes.rows_per_token)))
        if (total := sum(by_layer[-1])) != rows:
            raise ValueError(f"engram_vocab_size gives layer {layer} {total} rows, but engram_num_embeddings {rows}")
    return torch.tensor(by_layer, dtype=torch.int32, device="cpu").view(len(by_layer), -1, sizes.heads)


def multipliers(sizes: EngramSizes) -> Tensor:
    """Odd numbers whose products with an id fit 63 bits. DeepSeek draws them with NumPy's generator."""
    bound = (2**63 - 1) // sizes.mapped_vocabulary // 2
    generators = (np.random.default_rng(_SEED_PER_LAYER * layer) for layer in sizes.rows)
    draws = [generator.integers(bound, size=sizes.max_ngram, dtype=np.int64) for generator in generators]
    return torch.from_numpy(2 * np.stack(draws) + 1)


class EngramTables:
    """The tables of all layers and the constants of their hashes. It is no module, so that it never moves."""

    def __init__(self, sizes: EngramSizes, weights: Weights) -> None:
        self._token_map = weights.token_map()
        self._pad_id = int(self._token_map[sizes.pad_token])
        self._multipliers, self._bucket_sizes = multipliers(sizes), bucket_sizes(sizes)
        self.tables = {layer: weights.table(layer) for layer in sizes.rows}

    def hashes(self, sequences: Sequence[Sequence[int]], runs: Sequence[range]) -> Tensor:
        """`[rows, layers, rows a token]`, for a run of each sequence's tokens."""
        # The tokens before each run are hashed with it, and dropped again.
        spans = [range(max(run.start - self._multipliers.shape[1] + 1, 0), run.stop) for run in runs]
        ids = [token for tokens, span in zip(sequences, spans, strict=True) for token in tokens[span.start : span.stop]]
        ends = list(itertools.accumulate(map(len, spans)))
        hashes = engram_hash(
            self._token_map[torch.tensor(ids, dtype=torch.int64, device="cpu")],
            torch.tensor([0, *ends], dtype=torch.int32, device="cpu"),
            self._multipliers,
            self._bucket_sizes,
            pad_id=self._pad_id,
        )
        return torch.cat([hashes[end - len(run) : end] for end, run in zip(ends, runs, strict=True)])

    def lookup(self, sequences: Sequence[Sequence[int]], runs: Sequence[range]) -> list[Tensor]:
        """The input of each Engram layer, in the order of `tables`."""
        hashes = self.hashes(sequences, runs).unbind(1)
        return [engram_lookup(ids, *table).flatten(1) for ids, table in zip(hashes, self.tables.values(), strict=True)]


class EngramGate(nn.Module):
    def __init__(self, architecture: Architecture, layer: int, weights: Weights) -> None:
        super().__init__()
        prefix, self._eps = f"layers.{layer}.engram.", architecture.eps
        self.wkv = JoinedLinear([weights.linear(f"{prefix}wkv.weight")])
        self.weight = frozen(weights.tensor(f"{prefix}q_weight") * weights.tensor(f"{prefix}k_weight"))

    def forward(self, residual: Tensor, rows: Tensor) -> Tensor:
        kv = self.wkv(rows).unflatten(1, (-1, residual.shape[2]))
        return engram_gate(residual, kv[:, :-1], kv[:, -1], self.weight, eps=self._eps)
