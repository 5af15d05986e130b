"""The sizes that cases are measured at, by device type."""

from typing import Any, NamedTuple

# (N, K)
LINEAR_WEIGHTS = {
    "cuda": (
        (4096, 4096),  # Llama 3 8B: attention output
        (10240, 5120),  # Qwen3 32B: q, k and v
        (5120, 8192),  # Qwen3 32B: attention output
        (34816, 5120),  # Qwen3 14B: gate and up
        (5120, 17408),  # Qwen3 14B: down
        (2112, 7168),  # DeepSeek V3: the query and key-value down projections
    ),
    "cpu": ((4096, 4096),),
}
LINEAR_TOKENS = {"cuda": (1, 16, 64, 128, 512, 4096), "cpu": (1, 16, 512)}
_8_BIT_INPUTS = ("w8a8_dynamic", "w4a8_dynamic", "fp8_per_tensor", "fp8_per_channel", "fp8_block")
LINEAR_SCHEMES = {
    "cuda": (*_8_BIT_INPUTS, "w4a8_float_groups", "fp8_block32", "w4a16", "nvfp4"),
    "cpu": _8_BIT_INPUTS,
}
# Those that are timed at one token only
LINEAR_DECODE_SCHEMES = {"cuda": (), "cpu": ("w4a8_float_groups", "w4a16", "nvfp4", "mxfp4", "mxfp4_fp8")}

# Operators that are bound by memory take [tokens, CHANNELS] on every device.
MEMORY_BOUND_TOKENS = (1, 64, 8192)
CHANNELS = 4096
# On a GPU, those with much narrower rows also take this many tokens.
NARROW_TOKENS = 262144


class MoeLayer(NamedTuple):
    """One rank's experts. A token chooses `top_k` among those of all the ranks."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int
    ranks: int


# Qwen3 30B-A3B has no name in the cases' ids. DeepSeek V4.1 Flash is spread over eight GPUs.
MOE_LAYERS = {"": MoeLayer(128, 2048, 768, 8, 1), "v41": MoeLayer(48, 5120, 2304, 6, 8)}
# For each layer, the schemes and the (tokens, whether the load is skewed)
MOE_WORK: dict[str, dict[str, tuple[tuple[str, ...], tuple[tuple[int, bool], ...]]]] = {
    "cuda": {
        "": (
            ("w8a8_dynamic", "fp8_per_tensor", "fp8_block", "w4a8_dynamic", "mxfp4_fp8", "w4a16"),
            ((1, False), (16, False), (128, False), (4096, False), (128, True), (4096, True)),
        ),
        "v41": (("w8a8_dynamic", "fp8_block", "w4a8_dynamic", "mxfp4_fp8", "w4a16"), ((128, False), (16384, False))),
    },
    "cpu": {"": (("w8a8_dynamic", "fp8_per_tensor", "w4a8_dynamic"), ((1, False), (128, False)))},
}

# (heads, topk) of the indexers of DeepSeek V4.1 Flash and V3.2
INDEXER_V41, INDEXER_V32 = (32, 512), (64, 2048)
# (sequences, queries of each, keys of each)
INDEXER_WORK = {
    "cuda": ((1, 1, 131072), (16, 1, 32768), (16, 1, 131072), (64, 1, 131072), (1, 4096, 32768), (1, 4096, 131072)),
    "cpu": ((1, 1, 131072),),
}
# Decode at 32K tokens of context: V3.2 at batch 1, and V4 Flash, whose keys stand for four tokens, at batch 32
INDEXER_SERVING = ((*INDEXER_V32, 1, 1, 32768), (64, 512, 32, 1, 8192))
INDEXER_LONG = ((1, 1, 1048576), (1, 8192, 131072), (1, 8192, 1048576))
INDEXER_CANDIDATES = 2048

# (heads, topk, slots, row counts) of sparse attention on the CPU
SPARSE_MLA_CPU = (64, 640, 32768, (1, 256))

# Sparse attention on a GPU. Prefill: (heads, dimensions, topk, rows) of DeepSeek V3.2, V4 Flash and V4 Pro.
SPARSE_MLA_PREFILL = ((128, 576, 2048, 4096), (64, 512, 640, 4096), (128, 512, 1152, 4096))
SPARSE_MLA_PREFILL_SLOTS = 32768
# Prefill from quantized caches: (caches, heads, rows) of one of V4.1 Flash's eight ranks
SPARSE_MLA_QUANTIZED_PREFILL = (("v4_fp8_split", 8, 8192), ("v41", 8, 8192))
# Decoding: (caches, heads), each at every (sequences, queries of each)
SPARSE_MLA_DECODE = (("v32_fp8", 128), ("v32_fp8", 64), ("v4_fp8_split", 64), ("v41", 64), ("v32_fp8", 16), ("v41", 8))
SPARSE_MLA_BATCHES = ((1, 1), (16, 1), (64, 1), (128, 2))
# Those that are also timed with batch_invariant
SPARSE_MLA_INVARIANT = (("v32_fp8", 128), ("v41", 64), ("v41", 8))
SPARSE_MLA_DECODE_SLOTS = 2**21

# DeepSeek V3's hidden size, query rank, latent rank, and the rotary and plain widths of a head
MLA_SIZES = (7168, 1536, 512, 64, 128)
MLA_HEADS = {"cuda": (128, 16), "cpu": (16,)}
MLA_TOKENS = (1, 32, 256)

# The residual streams of DeepSeek V4.1 Flash
STREAMS, STREAM_WIDTH = 4, 5120
# The rows of the Engram table in pinned host memory. Their codes fill 8 GiB.
PINNED_ROWS = 2**25

# Tokens of the one sequence that a DeepSeek V4.1 layer decodes on a GPU
V41_CONTEXTS = (8192, 131072, 1048576)


def _model(model_type: str, *sizes: int, **options: object) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return {"model_type": model_type, **dict(zip((*names, "vocab_size"), sizes, strict=True)), **options}


# The configs of whole models, which get random weights
MODELS = {
    "qwen3-14b": _model("qwen3", 40, 5120, 17408, 40, 8, 151936, head_dim=128),
    "llama-3-8b": _model("llama", 32, 4096, 14336, 32, 8, 128256),
    "llama-3.2-1b": _model("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True),
    "smollm2-135m": _model("llama", 30, 576, 1536, 9, 3, 49152, tie_word_embeddings=True),
}
MODEL_SCHEMES = {"cuda": (*_8_BIT_INPUTS, "w4a16"), "cpu": _8_BIT_INPUTS}
# Those that are also timed with a quantized `lm_head`
MODEL_HEAD_SCHEMES = _8_BIT_INPUTS
DEFAULT_MODEL = {"cuda": "qwen3-14b", "cpu": "smollm2-135m"}
# (batches to decode, the tokens of their context, the tokens of a prompt)
MODEL_WORK = {"cuda": ((1, 32), 1024, 4096), "cpu": ((1,), 128, 512)}
