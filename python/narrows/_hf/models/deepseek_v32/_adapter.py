"""Puts a loaded DeepSeek V3.2 on narrows' operators.

The modules keep their names and their children, so the model saves, moves and quantizes as before. The decoder hands
each layer its metadata and its cache under keywords of narrows' own, and transformers builds no mask.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from narrows._hf._compat import CACHE_ARGUMENT
from narrows._hf._hooks import is_hooked
from narrows._hf._mixin import Mixin, mix_in
from narrows._hf.models import AdaptedModel
from narrows._hf.models.deepseek_v32 import _cache
from narrows._hf.models.deepseek_v32._attention import SparseAttention, pack_mla_weights
from narrows._hf.models.deepseek_v32._metadata import build_metadata
from narrows._ops.moe import moe_route

_SIZES = {
    "kv_lora_rank": (_cache.LATENT_DIM,),
    "qk_rope_head_dim": (_cache.ROPE_DIM,),
    "index_head_dim": (_cache.INDEX_DIM,),
    "num_attention_heads": range(1, 129),
    "index_n_heads": range(1, 65),
    "index_topk": range(1, 8193),
}


def adapt(model: Any) -> None:
    """Leaves the attention dense, with a warning that says why, if the operators cannot serve it."""
    decoder = model.base_model
    for block in decoder.layers:
        if hasattr(block.mlp, "gate"):
            mix_in(block.mlp.gate, Router)
    if reason := _why_unsupported(decoder) or _why_modules_need_dense(decoder):
        logging.getLogger(__name__).warning("The attention of %s stays dense: %s", model.name_or_path, reason)
        return
    for block in decoder.layers:
        mix_in(block.self_attn, SparseAttention)
    mix_in(decoder, SparseDecoder)
    mix_in(model, SparseCausalModel)


def _why_unsupported(decoder: Any) -> str | None:
    for name, allowed in _SIZES.items():
        if (size := getattr(decoder.config, name)) not in allowed:
            return f"the sparse operators do not take {name} = {size}"
    return None


def _why_modules_need_dense(decoder: Any) -> str | None:
    """Checked for every call, since the user may convert, move, hook or wrap a module at any time."""
    for block in decoder.layers:
        kv_up, indexer = block.self_attn.kv_b_proj, block.self_attn.indexer
        # Sparse attention reads the one's weight and calls the other's children, and calls neither.
        if type(kv_up) is not nn.Linear or kv_up.bias is not None or is_hooked(kv_up):
            return "a kv_b_proj has a hook, a bias or a wrapper such as LoRA's"
        if type(indexer).__name__ != "DeepseekV32Indexer" or is_hooked(indexer):
            return "an indexer has a hook or a wrapper"
        if kv_up.weight.dtype not in (torch.bfloat16, torch.float16):
            return f"the sparse operators do not take {kv_up.weight.dtype}"
        if kv_up.weight.device != decoder.layers[0].self_attn.kv_b_proj.weight.device:
            return "its layers are on several devices"
    return None


def _why_inputs_need_dense(mask: Any, positions: Tensor | None, cache: Any, options: dict[str, Any]) -> str | None:
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return "attention_mask is not a 2D padding mask"
    if options.get("output_attentions") or options.get("is_causal") is False:
        return "the sparse operators are causal, and return no attention weights"
    # As in transformers, positions that start again mark packed sequences only without a mask and a cache.
    may_be_packed = positions is not None and mask is None and cache is None
    if options.get("cu_seq_lens_q") is not None or (may_be_packed and _are_packed(positions)):
        return "several sequences are packed into one row"
    return None if cache is None or _cache.is_sparse(cache) else _cache.why_not_convertible(cache)


def _are_packed(positions: Any) -> bool:
    """A compiled model cannot look at the values, and has to assume so."""
    return positions.shape[-1] > 1 and (torch.compiler.is_compiling() or bool((positions.diff() != 1).any()))


class Router(Mixin):
    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.functional.linear(hidden_states.reshape(-1, self.hidden_dim).float(), self.weight.float())
        weights, ids = moe_route(
            logits,
            self.e_score_correction_bias.float(),
            top_k=self.top_k,
            scoring="sigmoid",
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            num_groups=self.num_group,
            top_groups=self.topk_group,
        )
        return logits, weights, ids.long()


class SparseDecoder(Mixin):
    """Decides for each call whether the attention is sparse, and prepares what its layers share."""

    _dense_was_chosen = False

    def set_attn_implementation(self, *args: Any, **options: Any) -> None:
        super().set_attn_implementation(*args, **options)  # type: ignore[misc]
        self._dense_was_chosen = True

    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        # A cache is known by its type, so that it is not lost under whichever keyword transformers passes it.
        for name in [name for name, value in options.items() if isinstance(value, Cache)]:
            cache = options.pop(name)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        options |= {CACHE_ARGUMENT: cache, "use_cache": use_cache}

        has_one_input = (input_ids is None) != (inputs_embeds is None)
        if has_one_input and self._is_sparse(attention_mask, position_ids, cache, options):
            hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            position_ids, metadata = self._prepare_step(hidden, attention_mask, position_ids, cache)
            options |= {"sparse_metadata": metadata, "sparse_cache": cache}
            # transformers takes a dict for the finished masks of each type of layer.
            input_ids, inputs_embeds, attention_mask = None, hidden, dict.fromkeys(self.config.layer_types)
        inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "position_ids": position_ids}
        return super().forward(**inputs, attention_mask=attention_mask, **options)  # type: ignore[misc]

    def _is_sparse(self: Any, mask: Any, positions: Tensor | None, cache: Any, options: dict[str, Any]) -> bool:
        if self._dense_was_chosen or self.config._attn_implementation != "sdpa":
            return False
        reason = _why_modules_need_dense(self) or _why_inputs_need_dense(mask, positions, cache, options)
        if reason is not None and not torch.compiler.is_compiling():
            warnings.warn(f"DeepSeek V3.2 attends densely, since {reason}", stacklevel=1)
        return reason is None

    def _prepare_step(self: Any, hidden: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any) -> Any:
        past, kv_length = 0, hidden.shape[1]
        if cache is not None:
            self._prepare_cache(cache, hidden)
            past, (kv_length, _) = cache.layers[0].get_seq_length(), cache.layers[0].get_mask_sizes(kv_length)
        if positions is None:
            positions = torch.arange(hidden.shape[1], device=hidden.device)[None] + past
        angles = self.rotary_emb(hidden.new_empty(0, dtype=torch.float32), positions)
        return positions, build_metadata(self.config, hidden, angles, mask, past, kv_length)

    def _prepare_cache(self: Any, cache: Cache, hidden: Tensor) -> None:
        if not _cache.is_sparse(cache):
            _cache.convert(cache, len(self.layers), len(hidden), hidden.dtype, hidden.device)


class SparseCausalModel(AdaptedModel):
    def set_attn_implementation(self: Any, *args: Any, **options: Any) -> None:
        self.base_model.set_attn_implementation(*args, **options)  # The two share their config.

    def generate(self, *args: Any, **options: Any) -> Any:
        # transformers' own loops leave the weights alone. Another might not.
        packs = options.get("custom_generate") is None and self._runs_own_attention()
        with self._pack_weights()() if packs else contextlib.nullcontext():
            return super().generate(*args, **options)  # type: ignore[misc]

    def create_masks_for_generate(
        self: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> Tensor | None:
        """`generate` calls this before each step with a static cache, outside of the compiled model.

        The cache must be allocated out here, and the padding mask must keep its shape from step to step.
        """
        (cache,) = (value for value in options.values() if isinstance(value, Cache))
        if self.base_model._is_sparse(attention_mask, None, cache, {}):
            self.base_model._prepare_cache(cache, inputs_embeds.to(self.device))
        if attention_mask is None:
            return None
        return nn.functional.pad(attention_mask, (0, cache.get_max_length() - attention_mask.shape[1]))

    @contextlib.contextmanager
    def _with_stock_attention(self: Any) -> Iterator[None]:
        decoder = self.base_model
        before, decoder._dense_was_chosen = decoder._dense_was_chosen, True
        try:
            yield
        finally:
            decoder._dense_was_chosen = before

    def _runs_own_attention(self: Any) -> bool:
        return bool(self.base_model._is_sparse(None, None, None, {}))

    def _pack_weights(self: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
        packed = {block.self_attn: pack_mla_weights(block.self_attn) for block in self.base_model.layers}

        @contextlib.contextmanager
        def use() -> Iterator[None]:
            try:
                for layer, weights in packed.items():
                    vars(layer)["_mla_weights"] = weights
                yield
            finally:
                for layer in packed:
                    vars(layer)["_mla_weights"] = None

        return use
