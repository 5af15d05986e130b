"""quantize_model with calibration."""

import copy

import pytest
import torch
import transformers
from support import formats
from support.calibration import TEXT, error, tokens, uneven_model, with_outliers
from support.checkpoints import linear_weights, same_weights
from support.cli import save
from support.multimodal import multimodal_model
from support.tiny_models import byte_tokenizer, tiny_model

import narrows
from narrows._hf import _convert
from narrows._hf.calibration import _block
from narrows._hf.calibration._gptq import fit_weight
from narrows._hf.calibration._moments import Moments
from narrows._hf.calibration._smoothing import LinearSource
from narrows._hf.calibration._smoothing_table import RULES
from narrows._hf.loading._origin import Origin
from narrows._ops.quant_config import QuantConfig
from narrows.checkpoint._entries import LazyTensor, Unapplied

W4A8 = "w4a8_dynamic"


def calibrated(model, scheme=W4A8, **options):
    return narrows.quantize_model(copy.deepcopy(model), scheme, **{"calibration": tokens()} | options)


def uncalibrated(model, scheme=W4A8, **options):
    return narrows.quantize_model(copy.deepcopy(model), scheme, **options)


def correlated_inputs(count, columns, device):
    return (torch.randn(count, 24) @ torch.randn(24, columns) + torch.randn(count, columns)).to(device)


@pytest.mark.parametrize(
    "config",
    [
        *(QuantConfig(W4A8, size) for size in (None, 64)),
        *(QuantConfig("w4a16", 64, zero_points=zero_points) for zero_points in (False, True)),
        *(QuantConfig(scheme, None) for scheme in ("nvfp4", "mxfp4")),
    ],
    ids=str,
)
def test_error_feedback_is_gptq_as_its_paper_states_it(device, config):
    w, moments = torch.randn(16, 192, device=device), Moments(192, torch.device(device))
    moments.add(correlated_inputs(600, 192, device))
    parts = fit_weight(w, moments, config)
    steps = parts["scale"][:, None] * parts.get("group_scale", torch.ones_like(w[:, :1]))
    zeros = parts.get("zero_point", 0 * steps)
    assert ("zero_point" in parts) == config.zero_points
    codes = formats.code_values("mxfp4", device)[:16] if "fp4" in config.scheme else torch.arange(-8, 8, device=device)
    grids = ((codes - zeros[..., None]) * steps[..., None].double()).repeat_interleave(192 // steps.shape[1], 1)

    order, factor = moments.factorize()
    inverse, rest, want = torch.linalg.inv(factor.double() @ factor.double().T), w.double()[:, order], w.clone()
    for place, column in reversed(list(enumerate(order.tolist()))):
        nearest = (grids[:, column] - rest[:, place, None]).abs().argmin(1, keepdim=True)
        want[:, column] = grids[:, column].gather(1, nearest)[:, 0]
        update = inverse[place] / inverse[place, place]
        rest -= torch.outer(rest[:, place] - want[:, column], update)
        inverse -= torch.outer(inverse[:, place], update)
    # A tie that float32 breaks the other way changes the rest of its row.
    assert torch.isclose(narrows.pack_weight(**parts).dequantize(), want).all(1).sum() >= 15


def test_a_layer_makes_up_for_the_errors_in_its_input(device):
    w, x_float = torch.randn(16, 64, device=device), correlated_inputs(4000, 64, device)
    x = x_float * (1 + 0.2 * torch.randn(64, device=device))
    errors = []
    for aim in (x_float, None):
        moments = Moments(64, torch.device(device))
        moments.add(x, aim)
        weight = narrows.pack_weight(**fit_weight(w, moments, QuantConfig("w8a8_dynamic", None)))
        errors.append((x @ weight.dequantize().T - x_float @ w.T).norm())
    assert errors[0] < 0.5 * errors[1]


DEGENERATE = {
    "zero": lambda x: 0 * x,
    "dead columns": lambda x: x * (torch.arange(64) < 9),
    "rank one": lambda x: x[:, :1].expand_as(x),
    "outliers": lambda x: x * torch.logspace(-6, 6, 64),
}


@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_inputs_do_no_harm(device, kind):
    w, (x, unseen) = torch.randn(32, 64, device=device), DEGENERATE[kind](torch.randn(400, 64)).to(device).chunk(2)
    w[3] = 0
    moments = Moments(64, torch.device(device))
    moments.add(x, x)
    weights = (
        narrows.pack_weight(**fit_weight(w, moments, QuantConfig(W4A8, 32))),
        QuantConfig(W4A8, 32).quantize("", w),
    )
    ours, plain = ((unseen @ (weight.dequantize() - w).T).norm() for weight in weights)
    assert ours <= plain


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt2", "falcon", "opt", "deepseek_v3", "qwen2_moe", "granitemoe", "llama4_text"]
)
def test_calibration_lowers_the_error(device, family):
    model = uneven_model(family).to(device)
    result = calibrated(model)
    assert error(result, model) < 0.7 * error(uncalibrated(model), model)
    assert result.state_dict().keys() == uncalibrated(model).state_dict().keys()
    for key, tensor in result.state_dict().items():
        assert tensor.device.type == device
        if key.endswith("group_scale"):
            assert set(tensor.unique().tolist()) <= set(range(1, 17))
        elif key.endswith(".scale"):
            assert (tensor > 0).all()


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *((scheme, {}) for scheme in ("w4a16", "nvfp4", "mxfp4", "mxfp4_fp8")),
        ("w4a16", {"zero_points": True}),
        ("w4a16", {"group_size": None}),
    ],
)
def test_narrow_scales_are_calibrated_and_saved_exactly(device, scheme, options, tmp_path):
    model = uneven_model("qwen2_moe").to(device)
    result = calibrated(model, scheme, **options)
    assert error(result, model) < 0.7 * error(uncalibrated(model, scheme, **options), model)
    state = result.state_dict()
    for layer in (key.removesuffix("values") for key in state if key.endswith(".values")):
        assert (f"{layer}zero_point" in state) == ("zero_points" in options)
        scales = state.get(f"{layer}group_scale", state[f"{layer}scale"])
        assert torch.equal(scales, scales.bfloat16().half().float())
    result.save_pretrained(tmp_path / "saved")
    loaded = narrows.load_model(tmp_path / "saved", device=device)
    want, got = linear_weights(result), linear_weights(loaded)
    assert all(torch.equal(got[name].dequantize(), want[name].dequantize()) for name in want)
    assert torch.equal(*(each.model.layers[0].mlp.experts.gate_up_proj.dequantize() for each in (loaded, result)))


@pytest.mark.parametrize("scheme", ["w8a16", "nvfp4", "mxfp4"])
def test_narrow_scales_take_the_powers_of_two_that_they_can_hold(device, scheme):
    layer = narrows.nn.Linear(narrows.quantize_weight(torch.randn(32, 128, device=device), scheme))
    before, source = layer.weight.dequantize(), LinearSource(layer, repeats=2, head_dim=16)
    factors = source.share(torch.logspace(-3, 5, 64, base=2, device=device))
    applied = source.divide(factors)
    assert torch.equal(layer.weight.dequantize() * applied.view(2, 2, 16)[:, 1].reshape(32, 1), before)
    assert ((applied / factors).log2()[factors > 1].abs() <= 0.5).all()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        (
            "gemma4",
            {
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
        ),
    ],
)
def test_the_text_decoder_of_a_multimodal_model_is_calibrated(family, options):
    model = with_outliers(multimodal_model(family, **options))
    assert error(calibrated(model), model) < 0.7 * error(uncalibrated(model), model)


_SMALL = {
    **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.04,
    "mlp_only_layers": [0],
}


@pytest.mark.parametrize("model_type", RULES)
def test_each_smoothing_rule_applies_and_keeps_the_logits(model_type, monkeypatch):
    default = transformers.AutoConfig.for_model(model_type)
    known = default.to_dict().keys() | default.attribute_map.keys()
    heads = {"num_key_value_heads": 4} if "kv_lora_rank" in known else {"num_key_value_heads": 2, "head_dim": 16}
    config = type(default)(**{name: size for name, size in _SMALL.items() if name in known} | heads)
    model = with_outliers(transformers.AutoModelForCausalLM.from_config(config).eval())
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    smoothed, quantize_layers = set(), _block.quantize_layers

    def watched(weights, moments, settings, source):
        smoothed.update(name.split(".", 3)[3] for name in weights if source)
        return quantize_layers(weights, moments, settings, source)

    monkeypatch.setattr(_block, "quantize_layers", watched)
    # Eight bits leave far less error than a factor that went astray would.
    result = calibrated(model, "w8a8_dynamic", calibration=tokens(2))
    assert error(result, model) < 1.2 * error(uncalibrated(model, "w8a8_dynamic"), model)
    targets = {target for rule in RULES[model_type] for target in rule.targets}
    assert smoothed == {target for target in targets if model_type != "mixtral" or "attn" in target}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_16_bits_keeps_its_types_and_its_mode(device, dtype):
    original = uneven_model("qwen2", attention_dropout=0.5).to(device, dtype)
    model = calibrated(original.train())
    assert all(module.training for module in model.modules())
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert same_weights(model, calibrated(original.eval()))
    assert error(model.eval(), original) < 0.7 * error(uncalibrated(original), original)


def test_a_model_on_the_host_is_calibrated_on_the_gpu(gpu):
    model = uneven_model("qwen2_moe")
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), calibrated(model)
    assert torch.cuda.max_memory_allocated() > before
    assert {tensor.device.type for tensor in result.state_dict().values()} == {"cpu"}
    assert error(result, model) < 0.7 * error(uncalibrated(model), model)


def test_an_input_that_something_else_reads_is_not_smoothed():
    model = uneven_model()
    model.model.layers[1].post_attention_layernorm.register_forward_hook(lambda _norm, _inputs, x: x.clamp(-1, 1))
    result = calibrated(model, skip=["model.layers.0.self_attn.k_proj"])
    changed = {key for key, x in result.named_parameters() if not torch.equal(x, model.get_parameter(key))}
    assert changed == {"model.layers.0.post_attention_layernorm.weight", "model.layers.1.input_layernorm.weight"}


def test_values_are_not_smoothed_under_the_scales_of_a_kv_cache():
    model = uneven_model("qwen2")
    key = "model.layers.0.self_attn.v_proj.bias"
    assert not torch.equal(calibrated(model).get_parameter(key), model.get_parameter(key))
    scales = {"model.layers.0.self_attn.v_scale": LazyTensor.of(torch.ones(1))}
    vars(model)["_narrows_origin"] = Origin(unapplied=Unapplied(scales))
    assert torch.equal(calibrated(model).get_parameter(key), model.get_parameter(key))


def test_a_second_call_takes_the_layers_that_are_still_float():
    model = uneven_model("qwen3_moe")
    mixed = uncalibrated(model, "w8a8_dynamic", skip=["down_proj", "o_proj"])
    result = calibrated(mixed)
    assert result.model.layers[0].mlp.experts.down_proj.scheme == W4A8
    assert error(result, model) < 0.9 * error(uncalibrated(mixed), model)


def test_experts_that_see_few_tokens_take_the_search_with_no_data(device):
    model = uneven_model("qwen3_moe", num_experts_per_tok=1).to(device)
    rows = torch.full((4, 128), 20)
    experts = [each.model.layers[0].mlp.experts for each in (calibrated(model, calibration=rows), uncalibrated(model))]
    ours, plain = (each.down_proj.dequantize() for each in experts)
    assert sorted(map(torch.equal, ours, plain)) == [False, True, True, True]


def test_static_scales_are_nearly_as_good_as_dynamic_ones(device):
    model = uneven_model("qwen2_moe").to(device)
    result = calibrated(model, "w8a8_static")
    assert {weight.scheme for weight in linear_weights(result).values()} == {"w8a8_static"}
    assert result.model.layers[0].mlp.experts.down_proj.scheme == "w8a8_dynamic"
    assert error(result, model) < 1.5 * error(uncalibrated(model, "w8a8_dynamic"), model)


def test_a_layer_with_one_huge_token_stays_dynamic():
    model = tiny_model()
    boost = torch.tensor([1e3] + [1.0] * 127)[:, None]
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda _module, _inputs, x: x * boost)
    with pytest.warns(UserWarning, match=r"suits model.layers.\{1\}.mlp.down_proj, so .* w8a8_dynamic"):
        weights = linear_weights(calibrated(model, "w8a8_static"))
    assert [name for name in weights if weights[name].scheme != "w8a8_static"] == ["model.layers.1.mlp.down_proj"]


def test_a_failure_in_a_later_block_changes_nothing():
    model = uneven_model()
    model.model.layers[1].post_attention_layernorm.weight.data[5] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"cannot calibrate model.layers.1.mlp.gate_proj.* a NaN or an infinity"):
        narrows.quantize_model(model, W4A8, calibration=tokens())
    assert same_weights(model, before)
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def test_an_interruption_after_calibration_leaves_each_block_whole(monkeypatch):
    model, quantize = uneven_model(), _convert._quantize_group
    before, finished = copy.deepcopy(model), calibrated(model)

    def interrupted(model, selection, group, config):
        if group == ["model.layers.1.mlp.up_proj"]:
            raise KeyboardInterrupt
        quantize(model, selection, group, config)

    monkeypatch.setattr(_convert, "_quantize_group", interrupted)
    with pytest.raises(KeyboardInterrupt):
        narrows.quantize_model(model, W4A8, calibration=tokens())
    assert same_weights(model.model.layers[0], finished.model.layers[0])
    assert same_weights(model.model.layers[1], before.model.layers[1])


def test_blocks_that_text_goes_past_get_no_data():
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MllamaTextConfig(
        vocab_size=258, num_hidden_layers=3, cross_attention_layers=[1], pad_token_id=0, **sizes
    )
    model = transformers.MllamaForCausalLM(config).eval()
    ours, plain = (each(model).model.layers for each in (calibrated, uncalibrated))
    assert [same_weights(*pair) for pair in zip(ours, plain, strict=True)] == [False, True, False]


def test_a_file_is_read_with_the_models_own_tokenizer(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(save(tmp_path / "model", tiny_model()))
    want = calibrated(model, calibration=[byte_tokenizer()(TEXT).input_ids[:600]])
    assert same_weights(calibrated(model, calibration=path, calibration_tokens=600), want)
    with pytest.raises(ValueError, match="pass a `tokenizer`"):
        calibrated(tiny_model(), calibration=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "fp8_block"}, "fp8_block takes no calibration, which is for w8a8_dynamic, w8a8_static, w4a8"),
        ({"scheme": "w8a8_static", "calibration": None}, "w8a8_static needs calibration data"),
        ({"calibration": None, "calibration_tokens": 600}, "need a calibration"),
        ({"calibration": tokens(3)}, "calibration has 384 tokens, and calibrating this model needs at least 512"),
        ({"calibration_tokens": 100}, "needs at least 512 tokens, and the limit is 100"),
        ({"calibration": tokens() + 230}, "has the token 261, but the model has only 258"),
        ({"calibration": -tokens()}, "has the token -31"),
        ({"calibration": ["some text"]}, "a file's path, or rows of token ids"),
        ({"calibration": tokens().float()}, "a file's path, or rows of token ids"),
        ({"calibration_device": "cuda:99"}, "cuda:99 is not available"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        calibrated(tiny_model(), **options)


def test_models_without_one_list_of_blocks_are_refused():
    with pytest.raises(ValueError, match="needs a transformers model, got a Sequential"):
        calibrated(torch.nn.Sequential(torch.nn.Linear(8, 8)))
    with pytest.raises(ValueError, match="whose blocks lie in"):
        calibrated(tiny_model("hrm_text"))
