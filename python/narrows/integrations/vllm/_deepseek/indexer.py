"""The selection of all three models. vLLM has made the queries and stored the keys."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context

from narrows._ops.indexer import indexer_scratch_bytes, indexer_topk
from narrows.integrations.vllm._deepseek.metadata import PagedMetadata, Sequences, Share, paged_backend

_KEY_SIZE = 128
# A page holds its keys' codes, and then four bytes of scales for each: one float32, or four E8M0.
_SCALE_BYTES = 4
MXFP4_KEY_BYTES = _KEY_SIZE // 2 + _SCALE_BYTES


def key_views(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales in vLLM's bytes `[pages, P, 132 or 68]`."""
    _, size, width = cache.shape
    codes, scales = cache.flatten(1).split([size * (width - _SCALE_BYTES), size * _SCALE_BYTES], 1)
    if width == MXFP4_KEY_BYTES:
        return codes.unflatten(1, (size, -1)), scales.unflatten(1, (size, -1))
    return codes.view(torch.float8_e4m3fn).unflatten(1, (size, -1)), scales.view(torch.float32)


def reserve(size: int, device: torch.device) -> None:
    """vLLM's profiling run has no caches to call our operators on. It measures the peak of torch's allocator."""
    torch.empty(size, dtype=torch.uint8, device=device)


class Selector(nn.Module):
    """Takes the place of an indexer's `indexer_op`. `backend` is the stock back end of its keys."""

    def __init__(
        self, indexer: Any, backend: type, candidates: Tensor | None = None, size: int = 8, is_source: bool = False
    ) -> None:
        super().__init__()
        self.k_cache, self.topk_indices_buffer = indexer.k_cache, indexer.topk_indices_buffer
        self.k_cache.get_attn_backend = lambda: paged_backend(backend)
        self._topk, self._max_keys = indexer.topk_tokens, indexer.max_model_len
        self._ratio = getattr(indexer, "compress_ratio", 1)
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT
        self._candidates, self._candidate_size, self._is_source = candidates, size, is_source

    def forward(self, hidden_states: Tensor, q: Tensor | tuple[Tensor, Tensor], k: None, weights: Tensor) -> None:
        codes, q_scale = q if isinstance(q, tuple) else (q, None)
        self.select(codes, q_scale, weights, self.topk_indices_buffer)

    def select(
        self,
        q: Tensor,
        q_scale: Tensor | None,
        weights: Tensor,
        out: Tensor,
        *,
        share: Share | None = None,
        prompts: bool = True,
    ) -> None:
        """Fills the step's rows of `out`, those of prompts only if `prompts`.

        With a `share`, which this rank also attends for, only its rows are scored, and they follow the decodes'.
        """
        everyone = get_forward_context().attn_metadata
        if not isinstance(everyone, dict):
            self._reserve(q, out)
            return
        metadata: PagedMetadata = everyone[self.k_cache.prefix]
        first = metadata.num_decode_tokens

        def score(rows: slice | Tensor, sequences: Sequences, start: int, results: Tensor) -> None:
            queries = (_take(q, rows), _take(weights, rows), None if q_scale is None else _take(q_scale, rows))
            self._score(*queries, sequences, start, results)

        if first:
            score(slice(first), metadata.decodes, 0, out)
        if not (prompts and metadata.num_prefill_tokens):
            return
        if share is not None:
            score(share.rows, share.sequences(metadata.prompt_table), first, out[first:])
        elif (division := metadata.division) is None:
            score(slice(first, first + metadata.num_prefill_tokens), metadata.prompts, first, out[first:])
        else:
            own = out.new_empty(division.height, self._topk)
            score(division.share.rows, division.share.sequences(metadata.prompt_table), first, own)
            gathered = get_tp_group().all_gather(own, 0)
            torch.index_select(gathered, 0, division.places, out=out[first : first + len(division.places)])

    def _score(
        self, q: Tensor, weights: Tensor, q_scale: Tensor | None, sequences: Sequences, start: int, out: Tensor
    ) -> None:
        """The candidates never leave their rank: a source and its consumers get the same share."""
        options: dict[str, Any] = {"topk": self._topk, "compress_ratio": self._ratio, "out": out[: len(q)]}
        options["batch_invariant"] = self._batch_invariant
        if self._candidates is not None:
            candidates = self._candidates[start : start + len(q)]
            options["candidate_size"] = self._candidate_size
            if self._is_source:
                options |= {"num_candidates": candidates.shape[1], "out_candidates": candidates}
            else:
                options["candidates"] = candidates
        keys, k_scale = key_views(self.k_cache.kv_cache)
        indexer_topk(q, keys, weights, q_scale, k_scale, **sequences._asdict(), **options)

    def _reserve(self, q: Tensor, out: Tensor) -> None:
        # A share's queries are copied, and the results are gathered from all ranks.
        exchanged = q.nbytes + 2 * out.nbytes if get_tp_group().world_size > 1 else 0
        reserve(indexer_scratch_bytes(len(out), self._max_keys) + exchanged, q.device)


def _take(x: Tensor, rows: slice | Tensor) -> Tensor:
    """torch cannot gather every 8-bit float, so those go as bytes."""
    if isinstance(rows, slice):
        return x[rows]
    return x.view(torch.uint8).index_select(0, rows).view(x.dtype) if x.itemsize == 1 else x.index_select(0, rows)
