"""What an attention layer of DeepSeek V4 or V4.1 is given besides its input and its weights."""

from typing import NamedTuple

from torch import Tensor

from narrows._ops.sparse_mla import SparseMlaPlan
from narrows.nn._deepseek_v41._config import INDEX_HEAD_DIM, DeepseekV41Config, is_v4

WINDOW_FORMAT, COMPRESSED_FORMAT, V4_FORMAT = "v41_fp8", "v41_fp4", "v4_fp8_split"
ENTRY_BYTES = {WINDOW_FORMAT: 528, COMPRESSED_FORMAT: 288, V4_FORMAT: 584}
INDEX_FORMAT, KEY_BYTES, KEY_SCALES = "mxfp4", INDEX_HEAD_DIM // 2, INDEX_HEAD_DIM // 32


def window_format(config: DeepseekV41Config) -> str:
    return V4_FORMAT if is_v4(config) else WINDOW_FORMAT


def compressed_format(config: DeepseekV41Config) -> str:
    return V4_FORMAT if is_v4(config) else COMPRESSED_FORMAT


class IndexKeys(NamedTuple):
    """Pages of index keys. `state` is that of the compressor that V4's indexer has to itself."""

    codes: Tensor
    scales: Tensor
    state: Tensor | None


class SourceCaches(NamedTuple):
    """What a KV source writes. A ratio of 1 has no compressor's `state`, and a layer without an indexer no `keys`."""

    compressed: Tensor
    state: Tensor | None
    keys: IndexKeys | None


class LayerCaches(NamedTuple):
    """A layer's own window, and the caches of its KV source, which is None for a ratio of 0."""

    window: Tensor
    source: SourceCaches | None


class Selection(NamedTuple):
    """What an index source hands to later layers. Only the candidate source has `candidates`."""

    indices: Tensor
    candidates: Tensor | None
    plan: SparseMlaPlan


class AttentionMetadata(NamedTuple):
    """Where the rows of a step belong. All layers share it, and only read it.

    Tensors by row may be longer than the step. Padding rows have the slot -1. The dicts are by compression ratio.

    Attributes:
        starts: int32 `[sequences]`: the tokens before this step.
        seq_lens: The same, with this step's.
        cu_seqlens: int32 `[sequences + 1]`: where each sequence's rows start.
        positions: By row.
        window_slots: By row.
        angles: `[rows, 2, pairs]`, cosines and then sines.
        group_slots: Of the groups that the step finishes, in the order of `compress_kv`, and then -1.
        group_angles: Likewise.
        block_table: int32 `[sequences, pages]`, of the sources' caches.
        window_block_table: The same, of the windows.
        state_block_table: int32 `[sequences, 1]`, of the compressors' states.
        head_rows: Counts up from 0, for each head of each row.
    """

    starts: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor
    positions: Tensor
    window_slots: Tensor
    angles: dict[int, Tensor]
    group_slots: dict[int, Tensor]
    group_angles: dict[int, Tensor]
    block_table: Tensor
    window_block_table: Tensor
    state_block_table: Tensor
    head_rows: Tensor
