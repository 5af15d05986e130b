"""llama.cpp, as a baseline of whole models on the CPU. It runs a GGUF of the same weights, with its defaults."""

import contextlib
import ctypes
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrows.bench._case import Baseline

# gguf's names for the layers of a block
_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@functools.cache
def _library() -> tuple[Any, Any]:
    """Its bindings, and the callback that silences its log, which must stay alive."""
    import llama_cpp

    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    llama_cpp.llama_backend_init()
    return llama_cpp, quiet


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    decoder = model.get_decoder()
    yield "token_embd", decoder.embed_tokens.weight
    yield "output_norm", decoder.norm.weight
    if model.lm_head.weight is not decoder.embed_tokens.weight:
        yield "output", model.lm_head.weight
    for index, block in enumerate(decoder.layers):
        for name, layer in _LAYERS.items():
            weight = block.get_submodule(layer).weight
            if name in ("attn_q", "attn_k"):  # It rotates adjacent columns, and transformers a head's two halves.
                weight = weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            yield f"blk.{index}.{name}", weight


def _write(model: Any, type_name: str, path: Path) -> None:
    import gguf

    config, kind = model.config, gguf.GGMLQuantizationType[type_name]
    is_plain = config.model_type == "llama" and not (config.attention_bias or config.mlp_bias)
    if not is_plain or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only a Llama with no biases and no scaled RoPE is written as GGUF")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in _tensors(model):
        floats = weight.detach().float().numpy()
        if floats.ndim == 1:
            writer.add_tensor(f"{name}.weight", floats)
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(floats, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Decoder:
    """Has the members of a `GraphDecoder` for one sequence."""

    def __init__(self, context: Any, vocabulary: int) -> None:
        self._context, self._vocabulary = context, vocabulary
        self.tokens, self.position = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)

    def prefill(self, prompt: Tensor) -> Tensor:
        return self._run(prompt[0].tolist(), 0)

    def step(self) -> Tensor:
        return self._run(self.tokens[0].tolist(), int(self.position))

    def _run(self, ids: list[int], position: int) -> Tensor:
        library, _ = _library()
        library.llama_memory_seq_rm(library.llama_get_memory(self._context), 0, position, -1)
        tokens = (library.llama_token * len(ids))(*ids)
        if status := library.llama_decode(self._context, library.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        start = ctypes.addressof(library.llama_get_logits_ith(self._context, -1).contents)
        return torch.frombuffer((ctypes.c_float * self._vocabulary).from_address(start), dtype=torch.float32)[None]


class Model:
    """A float model of transformers, with all its matrices in the type that stands for `scheme`."""

    BASELINE = Baseline("llama.cpp", "Q8_0 or Q4_0 in every matrix, on the same threads", ("llama-cpp-python", "gguf"))
    TYPES = {"w8a8_dynamic": "Q8_0", "w4a8_dynamic": "Q4_0"}  # noqa: RUF012

    def __init__(self, model: Any, scheme: str, stack: contextlib.ExitStack) -> None:
        library, _ = _library()
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
        _write(model, self.TYPES[scheme], path)
        self._stack, self._vocabulary = stack, model.config.vocab_size
        self._model = library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
        if not self._model:
            raise RuntimeError("it did not load the GGUF file")
        stack.callback(library.llama_model_free, self._model)

    def make_decoder(self, _batch: int, length: int) -> _Decoder:
        library, _ = _library()
        options = library.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = length, *[torch.get_num_threads()] * 2
        context = library.llama_init_from_model(self._model, options)
        if not context:
            raise RuntimeError("llama.cpp made no context")
        self._stack.callback(library.llama_free, context)
        return _Decoder(context, self._vocabulary)
