"""What must survive, or follow, a change of weights: addresses, the compile cache's key and the KV cache's scales."""

import gc
import json
import shutil
from unittest import mock

import pytest
import torch
from ranks import engine_config, loaded_model, run_model
from support import checkpoints as stored
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from narrows import QuantizedWeight
from narrows.integrations.vllm._pieces import Piece

IDS = list(range(3, 120, 9))
FP8 = {"quant_method": "fp8"}
STATIC_FP8 = stored.plain(448, None, input_scale=0.1)
NORM = "model.layers.0.post_attention_layernorm"
W4A8 = {"narrows": {"scheme": "w4a8_dynamic", "group_size": 32}}


def write(folder, encode, settings=None, family="qwen3_moe", **options):
    """Each folder gets other weights."""
    stored.write(folder, lambda _: encode, settings, family=family, **{"num_hidden_layers": 1} | options)
    torch.manual_seed(sum(folder.name.encode()))
    floats = {name: tensor for name, tensor in stored.stored_tensors(folder).items() if "zero" not in name}
    changed = {name: tensor.roll(int(torch.randint(1, 9, ())), 0) for name, tensor in floats.items() if tensor.ndim}
    stored.edit_tensors(folder, changed)
    return folder


def addresses(model):
    weights = (value for module in model.modules() for value in vars(module).values())
    storages = [weight._storage for weight in weights if isinstance(weight, QuantizedWeight)]
    return [tensor.data_ptr() for tensor in (*storages, *model.parameters())]


def send(model, config, tensors):
    """As a trainer may: one tensor a call."""
    start_reload(model)
    for name, tensor in tensors.items():
        model.load_weights([(name, tensor)])
    finish_reload(model, config.model_config, torch.device("cpu"))


def reloaded(first, second, how, mode="layerwise", **options):
    """The logits before and after the reload, and those of the second folder when it is loaded afresh."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_RELOAD_MODE", mode)
        with loaded_model(first, **options) as model:
            config, before, held = get_current_vllm_config(), run_model(model, IDS), addresses(model)
            for _ in range(2):
                if how == "files":
                    reload_weights(config, model, None, str(second), True)
                else:
                    send(model, config, stored.stored_tensors(second))
            assert addresses(model) == held
            after = run_model(model, IDS)
    with loaded_model(second, **options | {"load_format": "auto"}) as model:
        return before, after, run_model(model, IDS)


@pytest.mark.parametrize(
    ("encode", "settings", "how", "options"),
    [
        (stored.ascend_dynamic, None, "files", {"enable_expert_parallel": True}),
        (stored.ascend_static, None, "tensors", {}),
        (STATIC_FP8, FP8, "tensors", {}),
        (STATIC_FP8, FP8, "files", {"mode": "direct"}),
        (None, FP8, "files", {"additional_config": W4A8}),
        (None, FP8, "tensors", {"additional_config": W4A8, "load_format": "dummy"}),
    ],
    ids=["int8", "static", "fp8", "direct", "float", "dummy"],
)
def test_a_reload_gives_the_new_model_at_the_old_addresses(groups, tmp_path, encode, settings, how, options):
    extra = {f"{NORM}.bias": torch.randn(128)} if settings is None else {}
    folders = [write(tmp_path / name, encode, settings, extra=extra) for name in ("a", "b")]
    for folder in folders if encode is None else ():
        stored.edit_json(folder / "config.json", quantization_config=None)
    for before, after, fresh in groups[2](reloaded, *folders, how, **options):
        assert before != after == fresh


def test_a_reload_does_not_depend_on_which_scales_are_equal(groups, tmp_path):
    folders = [write(tmp_path / name, STATIC_FP8, FP8) for name in ("a", "b")]
    scales = [name for name in stored.stored_tensors(folders[0]) if name.endswith("weight_scale")]
    stored.edit_tensors(folders[0], dict.fromkeys(scales, torch.tensor([1e-4])))
    ((before, after, fresh),) = groups[1](reloaded, *folders, "files")
    assert before != after == fresh


def refused_reload(first, second):
    with loaded_model(first) as model:
        before = run_model(model, IDS)
        with pytest.raises(ValueError, match="the model is unchanged"):
            reload_weights(get_current_vllm_config(), model, None, str(second), True)
        return before == run_model(model, IDS)


def test_another_scheme_is_refused_before_anything_changes(groups, tmp_path):
    folders = write(tmp_path / "a", stored.ascend_dynamic), write(tmp_path / "b", stored.ascend_w4a8)
    assert groups[1](refused_reload, *folders) == [True]


def send_all_but(folder, lost):
    # In the direct mode, vLLM may notice first.
    with mock.patch.dict("os.environ", VLLM_RELOAD_MODE="layerwise"), loaded_model(folder) as model:
        tensors = {name: tensor for name, tensor in stored.stored_tensors(folder).items() if lost not in name}
        send(model, get_current_vllm_config(), tensors)


@pytest.mark.parametrize(
    ("lost", "message"), [("k_proj", "fills only"), ("o_proj.weight_scale", r"lack .*o_proj\.weight_scale")]
)
def test_an_update_that_leaves_a_layer_half_done_fails(groups, tmp_path, lost, message):
    with pytest.raises(ValueError, match=message):
        groups[1](send_all_but, write(tmp_path, STATIC_FP8, FP8), lost)


def compile_keys(folder):
    """Before the model has loaded, and after."""
    with loaded_model(folder):
        configs = engine_config(folder), get_current_vllm_config()
        return [json.dumps(config.model_config.compile_factors()) for config in configs]


def test_the_compile_key_follows_whatever_changes_the_graph(groups, tmp_path):
    def keys(encode, bias=0.0):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        write(tmp_path / "model", encode, family="llama", extra={f"{NORM}.bias": torch.full((128,), bias)})
        return groups[1](compile_keys, tmp_path / "model")[0]

    int8, int4 = keys(stored.ascend_dynamic), keys(lambda w, _: stored.ascend_w4a8(w, group=64))
    assert int8[0] != int4[0]
    assert keys(stored.ascend_dynamic) == int8
    others = keys(lambda w, _: stored.ascend_w4a8(w, group=32)), keys(stored.ascend_dynamic, bias=1.0)
    assert len({after for _, after in (int8, int4, *others)}) == 4


def cache_scales(folder, then=None, **options):
    # vLLM's CPU attention, which does not run here, takes an FP8 cache only with AVX-512.
    with mock.patch("torch.cpu._is_avx512_supported", return_value=True), loaded_model(folder, **options) as model:
        if then is not None:
            reload_weights(get_current_vllm_config(), model, None, str(then), True)
        instances = getattr(model, "attention_instances", {})
        layers = [
            layer for layer in (*model.modules(), *instances.values()) if isinstance(layer, Attention | MLAAttention)
        ]
        return {(layer._k_scale.item(), layer._v_scale_float) for layer in layers}


def with_scales(folder, scales, settings=FP8, encode=STATIC_FP8, family="llama"):
    extra = {f"model.layers.0.self_attn.{name}": torch.tensor(value) for name, value in scales.items()}
    return write(folder, encode, settings, family, extra=extra)


@pytest.mark.parametrize(
    ("scales", "options", "want"),
    [
        ({"k_scale": 0.25, "v_scale": 0.5}, {}, (0.25, 0.5)),
        ({"k_scale": 0.25, "v_scale": 0.5}, {"family": "qwen2"}, (0.25, 0.5)),
        ({"k_proj.output_scale": 0.25, "v_proj.output_scale": [0.5]}, {}, (0.25, 0.5)),
        ({"kv_scale": 0.25}, {"family": "qwen3_moe"}, (0.25, 0.25)),
        (
            {"k_scale": [0.125, 0.25], "v_scale": [0.5, 0.25]},
            {"encode": None, "settings": stored.compressed_tensors(kv_cache_scheme={"strategy": "attn_head"})},
            (0.25, 0.5),
        ),
        ({}, {}, (1, 1)),
    ],
    ids=["plain", "from transformers", "outputs", "one for both", "by head, with float weights", "none"],
)
def test_an_fp8_cache_uses_the_calibrated_scales(groups, tmp_path, scales, options, want):
    folder = with_scales(tmp_path, scales, **options)
    assert groups[1](cache_scales, folder, kv_cache_dtype="fp8", dtype="bfloat16") == [{want}]


def test_the_cache_scales_are_reloaded_and_left_out_of_other_caches(groups, tmp_path):
    first, second = (with_scales(tmp_path / str(scale), {"kv_scale": scale}) for scale in (0.25, 0.5))
    assert groups[1](cache_scales, first, second, kv_cache_dtype="fp8", dtype="bfloat16") == [{(0.5, 0.5)}]
    for cache in ("auto", "fp8_e5m2"):
        assert groups[1](cache_scales, first, kv_cache_dtype=cache, dtype="bfloat16") == [{(1, 1)}]


def most_pieces_alive(folder):
    """Counted whenever a layer's modules are made."""
    counts, make_module = [], Piece.module

    def module(piece, like):
        counts.append(sum(type(each) is Piece for each in gc.get_objects()))
        return make_module(piece, like)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Piece, "module", module)
        with loaded_model(folder):
            return max(counts)


def test_pieces_are_freed_layer_by_layer(groups, tmp_path):
    folders = [write(tmp_path / str(depth), stored.ascend_dynamic, num_hidden_layers=depth) for depth in (1, 3)]
    shallow, deep = (groups[1](most_pieces_alive, folder) for folder in folders)
    assert shallow == deep
