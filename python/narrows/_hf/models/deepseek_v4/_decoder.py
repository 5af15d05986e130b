"""The layers of DeepSeek V4 and V4.1 between the token ids and the head. A pass never waits for the GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf.models.deepseek_v4._architecture import Architecture
from narrows._hf.models.deepseek_v4._attention import Attention, Step
from narrows._hf.models.deepseek_v4._engram import EngramGate, EngramTables
from narrows._hf.models.deepseek_v4._layout import Weights
from narrows._hf.models.deepseek_v4._moe import Mixture
from narrows._hf.models.deepseek_v4._projections import frozen
from narrows._ops.hyper_connections import HyperMix, hc_post, hc_pre
from narrows.checkpoint._progress import progress
from narrows.nn._deepseek_v41._cache import DeepseekV41Cache
from narrows.nn._deepseek_v41._metadata import LayerCaches


class _HyperConnection(nn.Module):
    def __init__(self, architecture: Architecture, weights: Weights, name: str) -> None:
        super().__init__()
        self._options: dict[str, Any] = {
            "sinkhorn_iters": architecture.sinkhorn_iters,
            "norm_eps": architecture.eps,
            "eps": architecture.hc_eps,
        }
        fn, base, scale = (weights.tensor(f"{name}_{part}") for part in ("fn", "base", "scale"))
        # V4's last collapse has parameters for `pre` alone.
        missing = architecture.streams * (architecture.streams + 2) - len(fn)
        self.fn = frozen(nn.functional.pad(fn, (0, 0, 0, missing)))
        self.base = frozen(nn.functional.pad(base, (0, missing)))
        self.scale = frozen(nn.functional.pad(scale, (0, 3 - len(scale))))

    def forward(self, residual: Tensor, pre_mix: Tensor | None) -> HyperMix:
        return hc_pre(residual, self.fn, self.scale, self.base, pre_mix, **self._options)


class _Layer(nn.Module):
    def __init__(self, architecture: Architecture, layer: int, weights: Weights) -> None:
        super().__init__()
        self.engram = EngramGate(architecture, layer, weights) if architecture.has_engram(layer) else None
        self.hc_attn = _HyperConnection(architecture, weights, f"layers.{layer}.hc_attn")
        self.attn = Attention(architecture.attention, layer, weights)
        self.hc_ffn = _HyperConnection(architecture, weights, f"layers.{layer}.hc_ffn")
        self.ffn = Mixture(architecture, layer, weights)

    def forward(
        self, residual: Tensor, pre: Tensor | None, ids: Tensor, rows: Tensor | None, caches: LayerCaches, step: Step
    ) -> tuple[Tensor, Tensor | None]:
        """V4.1 collapses the streams with the `pre` of the sublayer before, and V4, which passes None, with its own."""
        if self.engram is not None:
            residual = self.engram(residual, rows)
        mix = self.hc_attn(residual, pre)
        residual = hc_post(self.attn(mix.hidden, caches, step), residual, mix.post, mix.comb)
        mix = self.hc_ffn(residual, None if pre is None else mix.pre)
        return hc_post(self.ffn(mix.hidden, ids), residual, mix.post, mix.comb), None if pre is None else mix.pre


class Decoder(nn.Module):
    first_pre: Tensor | None

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        super().__init__()
        self.architecture = architecture
        self.embed = nn.Embedding.from_pretrained(weights.tensor("embed.weight"))
        layers = progress(range(architecture.layers), "Loading layers")
        self.layers = nn.ModuleList(_Layer(architecture, layer, weights) for layer in layers)
        self.hc_head = _HyperConnection(architecture, weights, "hc_head") if architecture.is_v4 else None
        self.norm = frozen(weights.tensor("norm.weight"))
        first_stream = torch.eye(1, architecture.streams, dtype=torch.float32, device=weights.device)
        self.register_buffer("first_pre", None if architecture.is_v4 else first_stream, persistent=False)
        self.engram = None if architecture.engram is None else EngramTables(architecture.engram, weights)

    @property
    def device(self) -> torch.device:
        return self.norm.device

    def host_inputs(self, sequences: Sequence[Sequence[int]], runs: Sequence[range]) -> list[Tensor]:
        """The tensors that `forward` takes for a run of each sequence's tokens, on the host."""
        ids = [token for tokens, run in zip(sequences, runs, strict=True) for token in tokens[run.start : run.stop]]
        rows = [] if self.engram is None else self.engram.lookup(sequences, runs)
        return [torch.tensor(ids, dtype=torch.int64, device="cpu"), *rows]

    def forward(self, cache: DeepseekV41Cache, ids: Tensor, *engram_rows: Tensor) -> Tensor:
        """The head's input, `[rows, hidden]`, for the pass that `cache` has begun."""
        cache._builder.write_angles(len(ids))
        architecture, step = self.architecture, Step(cache._builder.metadata)
        rows = {} if self.engram is None else dict(zip(self.engram.tables, engram_rows, strict=True))
        residual = self.embed(ids[:, None].expand(-1, architecture.streams))
        pre = None if self.first_pre is None else self.first_pre.expand(len(ids), -1)
        for number, layer in enumerate(self.layers):
            residual, pre = layer(residual, pre, ids, rows.get(number), cache._layer_caches(number), step)
        # Given `pre`, the collapse does not depend on the parameters, so any layer's serve.
        collapse = self.layers[-1].get_submodule("hc_ffn") if self.hc_head is None else self.hc_head
        return nn.functional.rms_norm(collapse(residual, pre).hidden, self.norm.shape, self.norm, architecture.eps)
