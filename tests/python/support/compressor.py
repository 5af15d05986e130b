"""The compressor in float64, and calls of narrows.compress_kv that are checked against it."""

import itertools
from dataclasses import dataclass

import torch

import narrows
from support.cache import rms_norm
from support.tensors import assert_same, poisoned_allocations

# The averages and the latents are each rounded once.
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def averages(kv, gate, bias, ratio, overlap):
    """Of each whole group of one sequence, in float64."""
    groups = len(kv) // ratio
    kv, gate = (x[: groups * ratio].double().unflatten(0, (groups, ratio)) for x in (kv, gate))
    if bias is not None:
        gate = gate + bias
    if overlap:

        def with_previous(x, absent):
            lower, upper = x.chunk(2, -1)
            return torch.cat([torch.cat([torch.full_like(lower[:1], absent), lower[:-1]]), upper], 1)

        kv, gate = with_previous(kv, 0), with_previous(gate, -torch.inf)
    return (kv * gate.softmax(1)).sum(1)


@dataclass
class Compressor:
    """Some requests, with all the tokens that each has had. Its state starts as NaN."""

    device: str
    ratio: int
    overlap: bool = False
    columns: int = 32
    requests: int = 1
    block_rows: int | None = None
    table_width: int = 1
    biased: bool = True
    dtype: torch.dtype = torch.float32
    out_dtype: torch.dtype = torch.float32
    eps: float = 1e-6

    def __post_init__(self):
        self.width = self.columns * (1 + self.overlap)
        self.block_rows = self.block_rows or self.ratio * (1 + self.overlap)
        self.weight = (torch.randn(self.columns) + 0.5).to(self.out_dtype)
        self.bias = torch.randn(self.ratio, self.width) if self.biased and self.ratio > 1 else None
        blocks = self.requests * self.table_width
        self.table = torch.randperm(blocks + 1)[:blocks].view(self.requests, self.table_width).int()
        self.state = torch.full((blocks + 1, self.block_rows, 2 * self.width), torch.nan, device=self.device)
        self.history = [self.tokens(0) for _ in range(self.requests)]

    def tokens(self, count):
        """Values and then logits."""
        return (torch.randn(count, 2 * self.width) * 2).to(self.dtype)

    def arguments(self, chunks, padding=0):
        rows = torch.cat([*chunks, torch.full_like(self.tokens(padding), torch.nan)]).to(self.device)
        arguments = {
            "kv": rows[:, : self.width],
            "norm_weight": self.weight.to(self.device),
            "cu_seqlens_q": integers([0, *itertools.accumulate(map(len, chunks))], self.device),
            "start_positions": integers([len(old) for old in self.history], self.device),
        }
        if self.ratio > 1:
            arguments |= {"gate": rows[:, self.width :], "state": self.state, "block_table": self.table.to(self.device)}
        if self.bias is not None:
            arguments["position_bias"] = self.bias.to(self.device)
        return arguments | {"ratio": self.ratio, "overlap": self.overlap, "eps": self.eps}

    def feed(self, chunks, padding=0, change=lambda arguments: arguments):
        """Checks one call's results and state, and returns each request's latents. A number means random tokens."""
        chunks = [self.tokens(chunk) if isinstance(chunk, int) else chunk for chunk in chunks]
        arguments, state = change(self.arguments(chunks, padding)), self.state.cpu().clone()
        with poisoned_allocations():
            latent, positions, token_index = (tensor.cpu() for tensor in narrows.compress_kv(**arguments))
        want, firsts, lasts, row = [], [], [], 0
        for request, chunk in enumerate(chunks):
            start = len(self.history[request])
            self.history[request] = torch.cat([self.history[request], chunk])
            want.append(self.latents(request)[start // self.ratio :])
            own = [(start // self.ratio + group) * self.ratio for group in range(len(want[-1]))]
            firsts += own
            lasts += [row + first + self.ratio - 1 - start for first in own]
            row += len(chunk)
            if self.ratio > 1:
                self.store(state, request, start)
        rows = min(row + padding, (row + padding) // self.ratio + self.requests)
        rest = [-1] * (rows - len(firsts))
        assert (positions.tolist(), token_index.tolist()) == (firsts + rest, lasts + rest)
        assert_same(latent[len(firsts) :], torch.zeros(len(rest), self.columns, dtype=self.out_dtype))
        limit = LIMITS[self.out_dtype]
        torch.testing.assert_close(latent[: len(firsts)].double(), torch.cat(want), rtol=limit, atol=min(limit, 1e-4))
        assert_same(self.state.cpu(), state)
        return latent[: len(firsts)].split([len(part) for part in want])

    def latents(self, request):
        kv, gate = self.history[request].chunk(2, 1)
        return rms_norm(averages(kv, gate, self.bias, self.ratio, self.overlap), self.weight, self.eps)

    def store(self, state, request, start):
        tokens = self.history[request]
        positions = torch.arange(max(start, len(tokens) - self.table_width * self.block_rows), len(tokens))
        blocks = self.table[request, positions // self.block_rows % self.table_width].long()
        kept = (blocks >= 0) & (blocks < len(state))
        state[blocks[kept], positions[kept] % self.block_rows] = tokens[positions[kept]].float()

    def reject(self, request, count):
        self.history[request] = self.history[request][:-count]
