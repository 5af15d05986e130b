"""An attention sublayer of DeepSeek V4 or V4.1, with its norm, and with projections that share an input joined."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from narrows._hf.models.deepseek_v4._layout import Weights
from narrows._hf.models.deepseek_v4._projections import JoinedLinear, UnroundedLinear, frozen
from narrows._ops.cache import rope, write_cache
from narrows._ops.indexer import prepare_indices
from narrows._ops.sparse_mla import SparseMlaPlan
from narrows.nn._deepseek_v41 import _stages
from narrows.nn._deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, DeepseekV41Config, is_v4
from narrows.nn._deepseek_v41._metadata import INDEX_FORMAT, AttentionMetadata, IndexKeys, LayerCaches
from narrows.nn._deepseek_v41._products import grouped_product, product


@dataclass
class Step:
    """What the layers of one pass share: the latest selection and candidates, and by ratio the attention plans."""

    metadata: AttentionMetadata
    indices: Tensor | None = None
    candidates: Tensor | None = None
    attention_plans: dict[int, SparseMlaPlan] = field(default_factory=dict)


class _Compressor(nn.Module):
    """Its projections are part of the attention's `unrounded`."""

    def __init__(self, config: DeepseekV41Config, ratio: int, weights: Weights, prefix: str, name: str) -> None:
        super().__init__()
        self._config, self._ratio = config, ratio
        self.projections = [f"{name}.wkv", f"{name}.wgate"] if ratio > 1 else [f"{name}.wkv"]
        self.norm = frozen(weights.tensor(f"{prefix}{name}.norm.weight"))
        self.ape = frozen(weights.tensor(f"{prefix}{name}.ape")) if is_v4(config) else None

    def forward(self, projected: dict[str, Tensor], state: Tensor | None, metadata: AttentionMetadata) -> Tensor:
        kv, gate = projected[self.projections[0]], projected[self.projections[1]] if self._ratio > 1 else None
        return _stages.pool_groups(self._config, self._ratio, kv, gate, self.norm, state, metadata, self.ape)


class _Indexer(nn.Module):
    """V4's has a compressor of its own. V4.1's makes its keys of the attention's latents, if its layer has any."""

    signs: Tensor

    def __init__(self, config: DeepseekV41Config, layer: int, weights: Weights, prefix: str) -> None:
        super().__init__()
        self._config, self._layer, self._ratio = config, layer, config.compress_ratios[layer]
        self.projections = ["indexer.weights_proj"]
        self.compressor = None
        if is_v4(config):
            self.compressor = _Compressor(config, self._ratio, weights, prefix, "indexer.compressor")
            self.projections[:0] = self.compressor.projections
            self.register_buffer("signs", _hadamard_signs().to(weights.device), persistent=False)
        elif layer in config.kv_source_layers:
            self.wk = frozen(weights.tensor(f"{prefix}indexer.wk.weight"))
            self.k_norm = frozen(weights.tensor(f"{prefix}indexer.k_norm.weight"))

    def forward(
        self, q: Tensor, projected: dict[str, Tensor], latent: Tensor | None, keys: IndexKeys, step: Step
    ) -> None:
        """Writes the new keys, and leaves its selection in `step`."""
        config, ratio, metadata = self._config, self._ratio, step.metadata
        q = _stages.rotate_heads(q, INDEX_HEAD_DIM, ratio, metadata)
        if self.compressor is not None:
            k = self.compressor(projected, keys.state, metadata)
            slots, cos, sin = _stages.group_places(ratio, len(k), metadata)
            write_cache(self._spread(rope(k, cos, sin)), keys.codes, slots, keys.scales, format=INDEX_FORMAT)
            q = self._spread(q.flatten(0, 1)).view_as(q)
        elif latent is not None:
            _stages.write_keys(config, ratio, product(latent, self.wk), self.k_norm, keys, metadata)
        # The model also multiplies the heads' weights by a positive constant, which changes no ranking.
        inputs = (q, projected["indexer.weights_proj"], step.candidates, keys, metadata)
        indices, _, candidates = _stages.choose_groups(config, self._layer, *inputs)
        step.indices = prepare_indices(indices, metadata.positions[: len(q)], compress_ratio=ratio)
        if candidates is not None:
            step.candidates = candidates

    def _spread(self, x: Tensor) -> Tensor:
        """The Hadamard transform, which keeps dot products and lessens the error of FP4. It is rounded once."""
        operand, signs = (x, self.signs) if x.is_cuda else (x.float(), self.signs.float())
        return torch.addmm(operand, operand, signs, beta=0, alpha=INDEX_HEAD_DIM**-0.5).to(x.dtype)


def _hadamard_signs() -> Tensor:
    signs = torch.ones(1, 1, dtype=torch.bfloat16, device="cpu")
    while len(signs) < INDEX_HEAD_DIM:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs


class Attention(nn.Module):
    """Three GEMMs precede the attention: `wq_a` with `wkv`, both `wq_b`, and all that stay float in `unrounded`."""

    def __init__(self, config: DeepseekV41Config, layer: int, weights: Weights) -> None:
        super().__init__()
        self._config, self._ratio = config, config.compress_ratios[layer]
        prefix = f"layers.{layer}.attn."
        self.norm = frozen(weights.tensor(f"layers.{layer}.attn_norm.weight"))
        self.attn_sink = frozen(weights.tensor(f"{prefix}attn_sink"))
        self.q_norm, self.kv_norm, self.wo_a = (
            frozen(weights.tensor(f"{prefix}{name}.weight")) for name in ("q_norm", "kv_norm", "wo_a")
        )
        is_source, selects = layer in config.kv_source_layers, layer in config.index_source_layers
        self.compressor = _Compressor(config, self._ratio, weights, prefix, "compressor") if is_source else None
        self.indexer = _Indexer(config, layer, weights, prefix) if selects else None
        self._has_indices = selects if is_v4(config) else self._ratio > 0
        self.wq_a_wkv, self.wq_b, self.wo_b = (
            JoinedLinear([weights.linear(f"{prefix}{name}.weight") for name in names])
            for names in (["wq_a", "wkv"], ["wq_b", "indexer.wq_b"] if selects else ["wq_b"], ["wo_b"])
        )
        names = [name for part in (self.compressor, self.indexer) if part is not None for name in part.projections]
        matrices = [weights.tensor(f"{prefix}{name}.weight") for name in names]
        self._unrounded_sizes = {name: len(matrix) for name, matrix in zip(names, matrices, strict=True)}
        self.unrounded = UnroundedLinear(torch.cat(matrices)) if matrices else None

    def forward(self, hidden: Tensor, caches: LayerCaches, step: Step) -> Tensor:
        config, ratio, metadata = self._config, self._ratio, step.metadata
        x = self.wq_a_wkv.normalize(hidden, self.norm, config.norm_eps)
        low_rank_q, kv = self.wq_a_wkv(x).split(self.wq_a_wkv.sizes, 1)
        q, *index_q = self.wq_b(self.wq_b.normalize(low_rank_q, self.q_norm, config.norm_eps)).split(self.wq_b.sizes, 1)
        q = _stages.rotate_heads(q, HEAD_DIM, ratio, metadata)
        if is_v4(config):
            # A rotation keeps each head's length. The norm follows it, since it would have to copy a slice of columns.
            q = nn.functional.rms_norm(q, [HEAD_DIM], eps=config.norm_eps)
        _stages.write_window(config, ratio, kv, self.kv_norm, caches.window, metadata)

        if self.unrounded is not None and (source := caches.source) is not None:
            sizes, latent = self._unrounded_sizes, None
            projected = dict(zip(sizes, self.unrounded(x.floats).split(list(sizes.values()), 1), strict=True))
            if self.compressor is not None:
                latent = self.compressor(projected, source.state, metadata)
                _stages.write_compressed(config, ratio, latent, source.compressed, metadata)
            if self.indexer is not None:
                self.indexer(*index_q, projected, latent, source.keys, step)

        indices = step.indices if self._has_indices else None
        if ratio not in step.attention_plans:
            step.attention_plans[ratio] = _stages.plan_attention(config, ratio, q, indices, metadata)
        out = _stages.attend(config, ratio, q, self.attn_sink, caches, metadata, indices, step.attention_plans[ratio])
        y: Tensor = self.wo_b(grouped_product(out, self.wo_a))
        return y
