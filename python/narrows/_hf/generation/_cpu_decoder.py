"""Runs one sequence on the CPU, with all of a model's blocks in one call of the library."""

import math
from typing import Any

import torch
from torch import Tensor

from narrows._hf.generation._plain_decoder import head_width
from narrows._ops.decoder import DecoderBlocks, KvCache


class CpuDecoder:
    """Has the members of a `GraphDecoder` for a batch of one. `blocks` are the model's `cpu_blocks`.

    The cache is float16, until a key or a value overflows that. From then on it is bfloat16.
    """

    def __init__(self, model: Any, blocks: DecoderBlocks, length: int) -> None:
        self.tokens = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
        self.position = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._blocks, self._decoder, self._head = blocks, model.get_decoder(), model.get_output_embeddings()
        config, self._sequence = model.config, list[int]()
        self._cache = KvCache.empty(
            config.num_hidden_layers, 0, config.num_key_value_heads, head_width(model), torch.float16
        )
        self.grow(length)

    def prefill(self, prompt: Tensor) -> Tensor:
        return self._run(prompt[0], 0)

    def step(self) -> Tensor:
        return self._run(self.tokens[0], int(self.position))

    def grow(self, length: int) -> None:
        old = self._cache
        blocks, pages, kv_heads, dim, _ = old.keys.shape
        self._cache, self.length = KvCache.empty(blocks, length, kv_heads, dim, old.keys.dtype), length
        for new, kept in zip(self._cache, old, strict=True):
            new[:, :pages] = kept
        angles = self._decoder.rotary_emb(self._decoder.norm.weight, torch.arange(length, device="cpu")[None])
        self._cos, self._sin = (table[0, :, : dim // 2].contiguous() for table in angles)

    def _run(self, ids: Tensor, position: int) -> Tensor:
        self._sequence[position:] = ids.tolist()
        x, places = self._decoder.embed_tokens(ids).float(), slice(position, position + len(ids))
        hidden = self._blocks(x, self._cache, position, self._cos[places], self._sin[places])
        if self._cache.keys.dtype == torch.float16 and not math.isfinite(hidden.sum()):
            self._cache = KvCache(*(part.view(torch.bfloat16) for part in self._cache))
            return self._run(ids.new_tensor(self._sequence), 0)
        logits: Tensor = self._head(self._decoder.norm(hidden))
        return logits
