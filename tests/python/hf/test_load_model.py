"""load_model on float checkpoints, sound and broken."""

import resource
import weakref
from pathlib import Path

import huggingface_hub
import pytest
import torch
from support.checkpoints import edit_json, edit_tensors, stored_tensors
from support.tiny_models import SCHEMES, logits, tiny_model

import narrows
from narrows._hf.loading._config import parse_config
from narrows._ops.quant_config import QuantConfig

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def sharded(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="400KB")
    return tmp_path


def load(folder, scheme="w8a8_dynamic", **options):
    return narrows.load_model(folder, scheme=scheme, **{"device": "cpu", **options})


@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("llama", scheme) for scheme in [None, *SCHEMES]),
        *(
            (family, "w4a8_dynamic")
            for family in ("qwen2", "gpt2", "opt", "qwen2_moe", "deepseek_v3", "gpt_oss", "hrm_text")
        ),
        *(("qwen3_moe", scheme) for scheme in [None, *SCHEMES]),
        *((family, "fp8_per_tensor") for family in ("mixtral", "granitemoe")),
    ],
)
def test_equals_quantizing_in_memory(family, scheme, device, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    model.to(device)
    if scheme is not None:
        narrows.quantize_model(model, scheme, group_size=64)
    loaded = load(tmp_path, scheme, group_size=64, device=device)
    assert repr(loaded) == repr(model)
    assert not any(module.training for module in loaded.modules())
    assert {tensor.device.type for tensor in [*loaded.parameters(), *loaded.buffers()]} == {device}
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
@pytest.mark.parametrize("block", [0, 1])
def test_tied_layers_share_one_weight_under_either_name(tmp_path, block):
    tiny_model("zamba2").save_pretrained(tmp_path)
    name = "model.layers.{}.shared_transformer.self_attn.q_proj"
    stored = stored_tensors(tmp_path)[name.format(0) + ".weight"]
    edit_tensors(tmp_path, {name.format(0) + ".weight": None} | {name.format(block) + ".weight": stored})
    model = load(tmp_path)
    first, second = (model.get_submodule(name.format(index)).weight for index in range(2))
    assert first is second
    assert torch.equal(first.dequantize(), narrows.quantize_weight(stored, "w8a8_dynamic").dequantize())


def test_one_float_layer_is_in_memory_at_a_time(folder, monkeypatch):
    quantize, storages, alive = QuantConfig.quantize, [], []

    def watched(self, name, weight):
        storages.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return quantize(self, name, weight)

    monkeypatch.setattr(QuantConfig, "quantize", watched)
    load(folder)
    assert alive == [1] * 14


def test_dtype_comes_from_the_config_unless_given(tmp_path):
    tiny_model("qwen2").bfloat16().save_pretrained(tmp_path)
    assert load(tmp_path).dtype == torch.bfloat16
    assert {parameter.dtype for parameter in load(tmp_path, dtype="float32").parameters()} == {torch.float32}
    edit_json(tmp_path / "config.json", dtype=None, torch_dtype="float16")
    assert load(tmp_path).dtype == torch.float16


def test_the_result_is_an_ordinary_model(folder, device):
    edit_json(folder / "generation_config.json", max_new_tokens=3, min_new_tokens=3)
    model = load(folder).to(device).half().float()
    assert model.name_or_path == str(folder)
    assert "quantization_config" not in model.config.to_dict()
    assert model.generate(torch.tensor([[1, 2]], device=device)).shape == (1, 5)
    assert not hasattr(model, "hf_quantizer")


def test_a_float_model_saves_and_loads_again(folder):
    model = load(folder, None)
    model.save_pretrained(folder / "copy")
    assert torch.equal(logits(load(folder / "copy", None)), logits(model))


def test_links_odd_names_and_windows_json_load_alike(sharded):
    want = logits(load(sharded))
    files = list(sharded.iterdir())
    odd = sharded / "my modèl [1]"
    odd.mkdir()
    (odd / "unrelated.safetensors").write_bytes(b"not read")
    for file in files:
        if file.suffix == ".json":
            (odd / file.name).write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
        else:
            (odd / file.name).symlink_to(file)
    assert torch.equal(logits(load(odd)), want)


def test_a_cached_hub_model_loads_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--narrows--tiny", "0" * 40
    snapshot = repository / "snapshots" / commit
    tiny_model().save_pretrained(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert torch.equal(logits(load("narrows/tiny")), logits(load(snapshot)))
    (snapshot / "model.safetensors").unlink()
    for name in ("narrows/tiny", "narrows/other"):
        with pytest.raises(ValueError, match="could not be downloaded"):
            load(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks {UP}"),
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({UP: torch.zeros(128, 192)}, rf"{UP} has shape \(128, 192\), but the config calls for \(192, 128\)"),
        ({"model.norm.weight": torch.ones(1)}, r"model.norm.weight has shape \(1,\)"),
        ({UP: torch.zeros(192, 128, dtype=torch.int8)}, f"{UP} has the type int8"),
        ({f"{UP}_scale": torch.ones(1)}, f"holds {UP}_scale, but no quantized {UP}"),
        ({"model.extra.weight": torch.ones(1)}, "holds model.extra.weight, which the model"),
        ({"model.norm.bias": torch.ones(128)}, "holds model.norm.bias, which the model"),
        ({"norm.weight": torch.ones(128)}, "holds both .*norm.weight"),
    ],
)
@pytest.mark.parametrize("scheme", [None, "w8a8_dynamic"])
def test_a_wrong_tensor_is_named(folder, changes, message, scheme):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        load(folder, scheme)


def test_a_weight_that_is_not_finite_is_named(folder):
    edit_tensors(folder, {UP: torch.full((192, 128), torch.inf)})
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj.*finite"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "layer"), [("qwen2_moe", "mlp.experts.2.up_proj"), ("mixtral", "block_sparse_moe.experts.2.w2")]
)
def test_a_missing_expert_is_named(tmp_path, family, layer):
    tiny_model(family).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"model.layers.1.{layer}.weight": None})
    with pytest.raises(ValueError, match=f"lacks model.layers.1.{layer}.weight$"):
        load(tmp_path, None)


def test_rotary_frequencies_and_prediction_heads_are_skipped(folder):
    want = logits(load(folder))
    extra = ("model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight")
    edit_tensors(folder, {name: torch.ones(4) for name in extra})
    assert torch.equal(logits(load(folder)), want)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda old: old[:-9], "config.json is not valid JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("model-00002-*", None, "has no model-00002"),
        ("model-00002-*", lambda old: old[:-1], "model-00002.* is truncated"),
        ("model-00002-*", lambda _: b"", "model-00002.* is truncated"),
        ("model-00002-*", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("*.index.json", lambda old: old.replace(b"model.norm", b"model.other"), "lacks model.other.weight"),
        ("*.index.json", None, "only safetensors"),
        ("*.index.json", lambda _: b"{}", "no weight_map"),
        ("*.index.json", lambda old: old.replace(b'"model-00002', b'"../model-00002'), "outside the folder"),
    ],
)
def test_a_broken_file_is_named(sharded, file, change, message):
    (path,) = sharded.glob(file)
    if change is None:
        path.unlink()
    else:
        path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(sharded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, "quant_method 'aqlm'"),
        ({"quantization_config": {"group_size": 0}}, "has no quant_model_description.json"),
        ({"quantization_config": "int8"}, "must be an object"),
        ({"model_type": "vit"}, "'vit', which is not a causal language model"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "runs no code"),
        ({"rotary_dim": 16}, "rotary_dim is 16, and transformers' model rotates 32"),
        ({"hidden_size": "wide"}, "config.json .* is not valid"),
    ],
)
def test_an_unusable_config_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_code_that_a_checkpoint_names_is_ignored(folder):
    (folder / "custom.py").write_text("raise AssertionError('imported')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", auto_map=auto_map, attn_implementation="someone/kernel")
    model = load(folder)
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaForCausalLM", "sdpa")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int3"}, "int3"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "npu"}, "device must be cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"device_map": "auto"}, "either device or device_map"),
        ({"scheme": None, "skip": "*.o_proj"}, "skip needs a scheme"),
        ({}, "is not a folder"),
    ],
)
def test_arguments_are_checked_before_the_path(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "absent", **options)


@pytest.mark.parametrize(
    ("family", "changes", "block"),
    [
        ("llama", {"num_hidden_layers": 2}, "model.layers.2"),
        ("llama", {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, "model.layers.2"),
        ("gpt2", {"n_layer": 2}, "transformer.h.2"),
    ],
)
def test_ordinary_blocks_beyond_the_configs_depth_are_refused(tmp_path, family, changes, block):
    tiny_model(family, num_hidden_layers=3).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=f"holds {block}.*does not use"):
        load(tmp_path)


def test_a_known_architecture_loads_under_another_model_type(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    want = logits(load(tmp_path))
    auto_map = {"AutoConfig": "own.DeepseekV3Config", "AutoModelForCausalLM": "own.DeepseekV3ForCausalLM"}
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=auto_map)
    assert torch.equal(logits(load(tmp_path)), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000, and narrows takes at most 1024"),
        ({"vision_config": {"depth": 10**6}}, "depth = 1000000"),
        ({"n_routed_experts": 10**8}, "at most 4096"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M" * 10**6}, "pattern = 1000000"),
        ({"model_type": "gpt_neo", "attention_types": [[["global"], 10**9]]}, "attention_types = 1000000000"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"num_hidden_layers": 1000, "num_local_experts": 1000}, "experts in all"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "to 3 of 2 experts"),
        ({"hidden_act": "SILU"}, "transformers knows no 'SILU'"),
        ({"num_hidden_layers": 1000}, "far more tensors than the 21"),
        ({"model_type": "gptj", "max_position_embeddings": 10**9, "rotary_dim": 16}, "masks and tables"),
    ],
)
def test_a_config_past_the_limits_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"max_new_tokens": "5"},
        {"max_new_tokens": -1},
        {"do_sample": "false"},
        {"eos_token_id": ["</s>"]},
        {"top_p": [1]},
    ],
)
def test_a_bad_generation_config_is_refused(folder, changes):
    edit_json(folder / "generation_config.json", **changes)
    with pytest.raises(ValueError, match=rf"generation_config\.json .* is not valid.*{next(iter(changes))}"):
        load(folder)


def test_mimos_published_window_leaves_out_the_query():
    assert parse_config({"model_type": "mimo_v2_flash", "sliding_window_size": 64}, "MiMo").sliding_window == 65


def test_the_hubs_options_choose_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--narrows--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, subfolder in (("main", "0" * 40, ""), ("v2", "1" * 40, ""), ("v2", "1" * 40, "a/b")):
        model = tiny_model(num_hidden_layers=1)
        model.save_pretrained(repository / "snapshots" / commit / subfolder)
        (repository / "refs" / revision).write_text(commit)
        options = {"revision": revision, "subfolder": subfolder, "cache_dir": tmp_path, "local_files_only": True}
        assert torch.equal(logits(load("narrows/tiny", None, token=False, **options)), logits(model))
    assert torch.equal(logits(load(repository / "snapshots" / commit, None, subfolder="a/b")), logits(model))
    with pytest.raises(ValueError, match="is a folder, so it has no revision"):
        load(repository / "snapshots" / commit, revision="v2")


def test_device_map_and_attn_implementation_reach_the_model(folder, device):
    want = logits(load(folder, device=device))
    index = 0 if device == "cuda" else device
    maps = [device, {"": index}, {"model": index, "lm_head": index}]
    for device_map in maps + ["auto"] * (torch.cuda.device_count() == (device == "cuda")):
        assert torch.equal(logits(load(folder, device=None, device_map=device_map)), want)
    model = load(folder, attn_implementation="eager")
    assert len(model(torch.tensor([[1, 2]]), output_attentions=True).attentions) == 2


def test_num_parameters_counts_quantized_weights(tmp_path):
    model = tiny_model("qwen2_moe")
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, "w4a8_dynamic")
    for options in ({}, {"exclude_embeddings": True}):
        assert loaded.num_parameters(**options) == model.num_parameters(**options)
    assert loaded.num_parameters(only_trainable=True) == sum(p.numel() for p in loaded.parameters() if p.requires_grad)


def test_a_float_model_that_cannot_fit_the_host_is_refused(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr("narrows._hf.loading._placement.host_memory", lambda **_options: size // 2)
    with pytest.raises(ValueError, match="does not fit in host memory"):
        load(tmp_path, None)


def test_more_shards_load_than_the_soft_limit_of_open_files_allows(tmp_path):
    model = tiny_model(num_hidden_layers=8)
    model.save_pretrained(tmp_path, max_shard_size=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 20, limits[1]))
    try:
        assert torch.equal(logits(load(tmp_path, None)), logits(model))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(("family", "key"), [("mistral", "sliding_window"), ("llama4_text", "attention_chunk_size")])
@pytest.mark.parametrize("size", [0, -1])
def test_an_empty_window_is_refused(family, key, size):
    with pytest.raises(ValueError, match=f"{key} must be at least 1, got {size}"):
        parse_config({"model_type": family, key: size}, "model")
