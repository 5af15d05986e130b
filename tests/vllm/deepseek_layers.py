"""vLLM's CUDA models of DeepSeek on gloo ranks, which pass for Hopper GPUs. Triton must be interpreted.

vLLM's own kernels cannot run here. So these functions fill the caches themselves, and call the plug-in's part of each
layer with metadata from the real builders.
"""

import contextlib
import inspect
import itertools
import pkgutil
from pathlib import Path
from unittest import mock

import torch
from ranks import engine_config, process_group
from torch.nn import functional
from triton import language
from triton.runtime import interpreter
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import CommonAttentionMetadata

import narrows
from narrows.checkpoint._entries import LazyWeight
from narrows.checkpoint._files import Files
from narrows.checkpoint._read import Checkpoint
from narrows.integrations.vllm._deepseek import indexer, metadata

_MAX_LENGTH, _PAGES = 512, 80
_FORMATS = {656: "v32_fp8", 584: "v4_fp8_split", 528: "v41_fp8", 288: "v41_fp4", 576: None}
_CLASSES = {
    "DeepseekV32ForCausalLM": "deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV32MTPModel": "deepseek_v32.nvidia.mtp:DeepseekV32MTP",
    "DeepseekV4ForCausalLM": "deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": "deepseek_v4.nvidia.mtp:DeepSeekV4MTP",
    "DeepseekV41ForCausalLM": "deepseek_v41.nvidia.vl_model:DeepseekV41ForCausalLM",
    "DSparkV41DraftModel": "deepseek_v41.nvidia.dspark:DSparkDeepseekV4ForCausalLM",
}
_groups, _stack = {}, contextlib.ExitStack()


def _convert_float(values, source, target, rounding, stock=interpreter._convert_float):
    """When Triton's interpreter rounds up to a power of two in FP8, it loses the carry."""
    if (source, target) != (language.float32, language.float8e4nv):
        return stock(values, source, target, rounding)
    return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def start(folder):
    interpreter._convert_float = _convert_float
    for name, target in _CLASSES.items():
        ModelRegistry.register_model(name, pkgutil.resolve_name(f"vllm.models.{target}"))
    _groups.update({size: _stack.enter_context(process_group(Path(folder) / str(size), size)) for size in (1, 2)})


def stop():
    _stack.close()


def on_ranks(size, name, *arguments, **options):
    return _groups[size](globals()[name], *arguments, **options)


@contextlib.contextmanager
def _as_hopper():
    platform = {
        "is_device_capability_family": lambda family, *_: family == 90,
        "get_device_capability": lambda *_: DeviceCapability(9, 0),
        "get_attn_backend_cls": lambda backend, **_: backend.get_path(),
    }
    with (
        mock.patch.multiple(current_platform, **platform),
        mock.patch.multiple(torch.cuda, Stream=mock.MagicMock(), Event=mock.MagicMock()),
        mock.patch.object(metadata, "_MIN_DIVIDED_SCORES", 0),
    ):
        yield


@contextlib.contextmanager
def _loaded(folder, cache="auto", is_draft=False, **options):
    settings = {"dtype": "bfloat16", "max_model_len": _MAX_LENGTH, "max_num_batched_tokens": _MAX_LENGTH}
    settings |= {"max_num_seqs": 8, "language_model_only": True, "kernel_config": {"enable_jit_warmup": False}}
    config = engine_config(folder, **settings | options)
    # The CPU platform has its own ideas of these.
    config.cache_config.cache_dtype = cache
    config.cache_config.block_size = 256 if config.model_config.hf_config.model_type == "deepseek_v4" else 64
    config.attention_config.sparse_mla_shard_q_min_tokens = 1
    with set_current_vllm_config(config), contextlib.ExitStack() as stack:
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size, backend="gloo")
        stack.callback(distributed.destroy_model_parallel)
        stack.enter_context(_as_hopper())
        model_config = config.speculative_config.draft_model_config if is_draft else None
        model = get_model(vllm_config=config, model_config=model_config)
        with torch.inference_mode():
            yield config, model


def refusal(folder, **options):
    try:
        with _loaded(folder, **options):
            return None
    except ValueError as error:
        return str(error)


def describe(folder, **options):
    """By module, the scheme of each of our layers, and where each attention's class is from."""
    with _loaded(folder, **options) as (_, model):
        found = {}
        for name, module in model.named_modules():
            if hasattr(module, "parts"):
                found[name] = getattr(module.parts[0].weight, "scheme", "float")
            elif hasattr(module, "local_experts"):
                found[name] = module.local_experts.gate_up_proj.scheme
            elif hasattr(module, "_sparse_indexer_and_attn"):
                found[name] = type(module).__module__
        return found


def _attentions(model):
    return [module for module in model.modules() if hasattr(module, "_sparse_indexer_and_attn")]


def _relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def _random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _own_heads(x, heads):
    first = distributed.get_tensor_model_parallel_rank() * heads
    return x[:, first : first + heads].bfloat16().contiguous()


class _Step:
    """Random caches in shuffled, padded pages, and the metadata of requests of (rows, length), padded to `tokens`."""

    def __init__(self, config, requests, tokens):
        self.requests, self.layers = requests, config.compilation_config.static_forward_context
        self.starts = [0, *itertools.accumulate(rows for rows, _ in requests)]
        self.tokens, self.tables, self.metadata, self.slots = tokens or self.starts[-1], {}, {}, {}
        for seed, (name, layer) in enumerate(self.layers.items()):
            is_cache = isinstance(layer, AttentionLayerBase) and not name.endswith("state_cache")
            if is_cache and (cache_config := layer.get_kv_cache_config(config)) is not None:
                self._add(config, name, layer, cache_config.spec, seed)

    def _add(self, config, name, layer, spec, seed):
        size, width = spec.num_states, spec.state_content_bytes or spec.head_size
        pages = torch.zeros(_PAGES, spec.page_size_bytes + 64, dtype=torch.uint8).view(spec.dtype)
        layer.kv_cache = pages[:, : size * width].unflatten(1, (size, width))
        slots = torch.arange(_PAGES * size)
        if name.endswith("k_cache"):
            codes, scales = indexer.key_views(layer.kv_cache)
            narrows.write_cache(_random(seed, len(slots), 128), codes, slots, scales, format=_key_format(layer))
        else:
            values = _random(seed, len(slots), spec.head_size)
            narrows.write_cache(values, layer.kv_cache, slots, format=_FORMATS[width])
        table = _random(seed, _PAGES).argsort().int()[: len(self.requests) * _MAX_LENGTH // spec.block_size]
        self.tables[name] = table = table.view(len(self.requests), -1)
        self.slots[name] = slots = torch.full((self.tokens,), -1)
        for row, request, position in self.rows():
            slots[row] = table[request, position // spec.block_size] * spec.block_size + position % spec.block_size
        starts = torch.tensor(self.starts, dtype=torch.int32)
        rows, lengths = torch.tensor(self.requests, dtype=torch.int32).T.contiguous()
        sizes = (len(self.requests), self.tokens, int(rows.max()), int(lengths.max()))
        common = CommonAttentionMetadata(
            starts, starts, lengths, *sizes, table, slots, seq_lens_cpu_upper_bound=lengths
        )
        builder = layer.get_attn_backend().get_builder_cls()(spec, [name], config, torch.device("cpu"))
        builder.build_tile_scheduler = lambda _: mock.MagicMock()
        self.metadata[name] = builder.build(0, common)

    def rows(self):
        """(row, request, position)"""
        for request, (rows, length) in enumerate(self.requests):
            yield from ((self.starts[request] + i, request, length - rows + i) for i in range(rows))

    def read(self, name, request, entries):
        cache = self.layers[name].kv_cache
        entries = torch.as_tensor(entries, dtype=torch.int64)
        slots = self.tables[name][request, entries // cache.shape[1]] * cache.shape[1] + entries % cache.shape[1]
        return narrows.read_cache(cache, slots, format=_FORMATS[cache.shape[2]]).float()

    def select(self, module, queries, candidates, **options):
        """For each row by itself, its selection and candidates."""
        name, results = module.k_cache.prefix, {}
        for row, request, position in self.rows():
            pages = self.tables[name][request].long()
            k, k_scale = (x.view(torch.uint8)[pages].view(x.dtype) for x in indexer.key_views(module.k_cache.kv_cache))
            q, q_scale, weights = (None if x is None else x[None, row : row + 1] for x in queries)
            results[row] = narrows.indexer_topk(
                *(q, k.flatten(0, 1)[None], weights, q_scale, k_scale.flatten(0, 1)[None]),
                topk=module.topk_tokens,
                seq_lens=torch.tensor([position + 1], dtype=torch.int32),
                compress_ratio=getattr(module, "compress_ratio", 1),
                candidates=candidates and candidates[row].candidates,
                **options,
            )
        return results


def _key_format(k_cache):
    return "mxfp4" if k_cache.head_dim == 68 else "fp8"


def _queries(module, tokens, seed):
    q = narrows.quantize(_random(seed, tokens, module.n_head, 128), _key_format(module.k_cache))
    weights = _random(seed, tokens, module.n_head)
    return (*q, weights) if _key_format(module.k_cache) == "mxfp4" else (q.values, None, weights)


def _selected(result):
    return result.indices[result.indices >= 0]


def attention_errors(folder, requests, tokens=None, **options):
    """Each layer's error against one row at a time, and the rows that this rank scored in each indexer."""
    with _loaded(folder, **options) as (config, model):
        layers, step = _attentions(model), _Step(config, requests, tokens)
        check = _latent_errors if hasattr(layers[0], "kv_lora_rank") else _windowed_errors
        with (
            set_forward_context(step.metadata, config, slot_mapping=step.slots),
            mock.patch.object(indexer, "indexer_topk", wraps=narrows.indexer_topk) as spy,
        ):
            errors = list(check(config.model_config.hf_config, layers, step))
        indexers = sum(layer.indexer is not None for layer in layers)
        return errors, sum(len(call.args[0]) for call in spy.call_args_list) / indexers


def _latent_errors(hf_config, layers, step):
    for seed, layer in enumerate(layers):
        q = _own_heads(_random(seed, step.tokens, hf_config.num_attention_heads, 576), layer.num_local_heads)
        out = q.new_zeros(step.tokens, layer.num_local_heads * layer.v_head_dim)
        given = {"ql_nope": q[..., :512], "mqa_q": q[..., 512:], "output": out, "layer_name": layer.layer_name}
        if layer.indexer is not None:
            queries = _queries(layer.indexer, step.tokens, seed)
            given |= {"index_q_fp8": queries[0], "index_weights_out": queries[2]}
            selections = step.select(layer.indexer, queries, None)
        names = list(inspect.signature(type(layer).__base__._sparse_indexer_and_attn).parameters)[1:]
        layer._sparse_indexer_and_attn(*map(given.get, names))
        want = []
        for row, request, _ in step.rows():
            kv = step.read(layer.layer_name, request, _selected(selections[row]))
            latent = (q[row].float() @ kv.T * layer.scale).softmax(-1) @ kv[:, :512]
            want.append(torch.einsum("hl,hlv->hv", latent, layer.W_UV.float()).flatten())
        yield _relative_error(out[: len(want)], torch.stack(want))


def _windowed_errors(hf_config, layers, step):
    source, candidates = getattr(hf_config, "candidate_source_layer_id", -1), None
    for number, layer in enumerate(layers):
        heads, queries = layer.n_local_heads, (None,) * 3
        q = _own_heads(_random(number, step.tokens, hf_config.num_attention_heads, 512) * 2, heads)
        q, out = functional.pad(q, (0, 0, 0, layer.padded_heads - heads)), layer._alloc_attn_out(step.tokens, q)
        if layer.indexer is not None:
            queries = _queries(layer.indexer, step.tokens, number)
            options = {"num_candidates": hf_config.candidate_topk_blocks} if number == source else {}
            selections = step.select(layer.indexer, queries, candidates, **options)
            candidates = selections if number == source else candidates
        layer._sparse_indexer_and_attn(None, *queries, q, None, None, out)
        want = []
        for row, request, position in step.rows():
            kv = step.read(layer.swa_cache_layer.prefix, request, range(max(position - 127, 0), position + 1))
            if owner := getattr(layer, "compressed_cache_prefix", layer.compress_ratio > 1 and layer.prefix):
                entries = range((position + 1) // 128) if layer.compress_ratio == 128 else _selected(selections[row])
                kv = torch.cat([kv, step.read(owner, request, entries)])
            logits = torch.cat([q[row, :heads].float() @ kv.T * 512**-0.5, layer.attn_sink[:heads, None]], 1)
            want.append(logits.softmax(-1)[:, :-1] @ kv)
        yield _relative_error(out[: len(want), :heads], torch.stack(want))


def _stored(folder, prefix):
    """Gives the checkpoint's weights as floats."""
    entries = Checkpoint(Files(folder)).contents().entries

    def read(name):
        entry = entries[f"{prefix}{name}.weight"]
        return (entry.read(torch.device("cpu")).dequantize() if isinstance(entry, LazyWeight) else entry.read()).float()

    return read


def _rotated(layer, x, positions, inverse=False):
    cos, sin = layer.rotary_emb.cos_sin_cache[positions].chunk(2, 1)
    return narrows.rope(x, cos, sin, inverse=inverse)


def projection_errors(folder, **options):
    """Of the linear layers around V4's or V4.1's attention and of a shared expert, with the steps fused into them."""
    with _loaded(folder, **options) as (config, model), set_forward_context(None, config):
        layer, weight, errors = _attentions(model)[1], _stored(folder, "layers.1."), {}
        x, positions = _random(0, 5, layer.hidden_size).bfloat16(), torch.tensor([0, 7, 100, 300, 511])

        q, _, kv = layer._split_qkv_and_norm(layer._fused_wqa_wkv_gemm(x))
        assert q.data.dtype == torch.float8_e4m3fn
        latents = [x.float() @ weight(f"attn.{name}").T for name in ("wq_a", "wkv")]
        norms = [weight(f"attn.{name}_norm") for name in ("q", "kv")]
        want_q, want_kv = (functional.rms_norm(y, n.shape, n) for y, n in zip(latents, norms, strict=True))
        want_heads = _own_heads((want_q @ weight("attn.wq_b").T).view(5, -1, 512), layer.n_local_heads)
        errors["q"] = _relative_error(layer._wq_b_proj(q), want_heads.flatten(1))
        errors["index q"] = _relative_error(layer.indexer._wq_b_proj(q), want_q @ weight("attn.indexer.wq_b").T)
        errors["kv"] = _relative_error(kv, want_kv)

        o = _random(1, 5, layer.n_heads, 512)
        o[..., :448] /= 4  # So that the rotation matters.
        groups = _rotated(layer, o, positions, inverse=True).view(5, layer.n_groups, -1)
        z = torch.einsum("tgk,gnk->tgn", groups, weight("attn.wo_a").view(layer.n_groups, layer.o_lora_rank, -1))
        got = layer._o_proj(_own_heads(o, layer.n_local_heads), positions)
        errors["o"] = _relative_error(got, z.flatten(1) @ weight("attn.wo_b").T)

        (expert,) = (m for name, m in model.named_modules() if name.endswith("layers.1.ffn.shared_experts"))
        gate, up = (8 * x.float() @ weight(f"ffn.shared_experts.{name}").T for name in ("w1", "w3"))
        want = (functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)) @ weight("ffn.shared_experts.w2").T
        errors["shared expert"] = _relative_error(distributed.tensor_model_parallel_all_reduce(expert(8 * x)), want)
        return errors


def fp4_errors(folder):
    """Of what V4.1's layer of ratio 2 writes to its FP4 caches, and of its index queries. Also the bytes of a token."""
    with _loaded(folder, cache="nvfp4_ds_mla") as (config, model):
        step, layer, weight = _Step(config, [(10, 110)], None), _attentions(model)[1], _stored(folder, "layers.1.attn.")
        positions, latent, keys = torch.arange(100, 110), _random(0, 10, 512).bfloat16(), layer.indexer.k_cache
        qr = _random(1, 10, layer.q_lora_rank).bfloat16()
        with set_forward_context(step.metadata, config):
            layer.compressor.insert_cache(latent, positions, layer.rotary_emb)
            q, q_scale, _ = layer.indexer(qr, latent, None, positions, layer.rotary_emb)
        firsts, slots = positions[::2], step.metadata[keys.prefix].slot_mapping[1::2]
        want_k = functional.rms_norm(latent[1::2].float() @ weight("indexer.wk").T, [128], weight("indexer.k_norm"))
        want_q = (qr.float() @ weight("indexer.wq_b").T).view(10, -1, 128)
        codes, scales = indexer.key_views(keys.kv_cache)
        pairs = [
            (step.read(layer.prefix, 0, firsts // 2), _rotated(layer, latent[1::2], firsts)),
            (narrows.read_cache(codes, slots, scales, format="mxfp4"), _rotated(layer, want_k, firsts)),
            (narrows.dequantize(q, q_scale, "mxfp4"), _rotated(layer, want_q, positions)),
        ]
        caches = [step.layers[name].kv_cache for name in step.metadata if not name.endswith("swa_cache")]
        return [_relative_error(*pair) for pair in pairs], sum(cache[0].numel() for cache in caches) / 64


def reserved_bytes(folder):
    """What a layer takes from torch's allocator in vLLM's profiling run, and what our operators need."""
    with _loaded(folder) as (config, model), set_forward_context(None, config):
        layer = _attentions(model)[1]
        q = torch.zeros(4, layer.padded_heads, 512)
        with mock.patch.object(torch, "empty", wraps=torch.empty) as spy:
            layer._sparse_indexer_and_attn(None, *_queries(layer.indexer, 4, 0), q, None, None, q)
        sizes = [call.args[0] for call in spy.call_args_list if call.kwargs.get("dtype") == torch.uint8]
        indexer_bytes = narrows.indexer_scratch_bytes(
            len(layer.topk_indices_buffer), _MAX_LENGTH // layer.compress_ratio
        )
        return sizes[-2:], [indexer_bytes, narrows.sparse_mla_scratch_bytes(layer.padded_heads, "cpu")]
