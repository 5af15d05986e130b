"""Decoder blocks on `rms_norm_quantize` and `gated_quantize`: one chain of our operators, and the same results."""

import copy
import pickle

import pytest
import torch
from support.tiny_models import SCHEMES, logits, relative_error, tiny_model, with_varied_norms
from torch.utils._python_dispatch import TorchDispatchMode

import narrows
from narrows._hf._fused_block import FusedBlock
from narrows._hf._mixin import original_class

pytestmark = pytest.mark.usefixtures("fused_anywhere")
MLP = ["linear", "rms_norm_quantize", "linear", "gated_quantize", "linear"]


class Kernels(TorchDispatchMode):
    """The names of the operators that run, other than views."""

    def __init__(self, model):
        super().__init__()
        self.names = []
        with torch.no_grad(), self:
            model(torch.zeros(1, 3, dtype=torch.int64, device=model.device))

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(operator._opname)
        return operator(*args, **kwargs or {})


def quantized(family="qwen3", scheme="w8a8_dynamic", **options):
    model = with_varied_norms(tiny_model(family, num_hidden_layers=3, initializer_range=0.05, **options))
    return narrows.quantize_model(model, scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_nothing_lies_between_one_attention_and_the_next(scheme, device, unfused):
    model = quantized(scheme=scheme, head_dim=64, intermediate_size=256).to(device, torch.bfloat16)
    assert " ".join(Kernels(model).names).count(" ".join([*MLP, "rms_norm_quantize", "linear"])) == 2
    assert relative_error(logits(model), unfused(logits, model)) < (0.1 if "fp8" in scheme else 0.04)


def test_layers_with_16_bit_activations_share_a_gemm_behind_the_fused_norm(device, unfused):
    model = quantized(scheme="nvfp4").to(device, torch.bfloat16)
    chain = "linear rms_norm_quantize linear silu mul linear rms_norm_quantize linear"
    assert " ".join(Kernels(model).names).count(chain) == 2
    assert relative_error(logits(model), unfused(logits, model)) < 0.02


@pytest.mark.parametrize(
    ("family", "options"), [("qwen2", {}), ("qwen3_moe", {}), ("llama", {"hidden_act": "gelu", "mlp_bias": True})]
)
def test_biases_experts_and_gelu(family, options, unfused):
    model = quantized(family, **options)
    assert Kernels(model).names.count("rms_norm_quantize") == (3 if "moe" in family else 6)
    assert relative_error(logits(model), unfused(logits, model)) < 5e-3


PLACES = ["", "input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.o_proj", "post_attention_layernorm"]


@pytest.mark.parametrize("name", [*PLACES, "mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"])
@pytest.mark.parametrize("kind", ["hook", "pre-hook", "forward", "class", "replaced"])
def test_a_change_to_any_module_of_a_block_counts(name, kind, unfused, monkeypatch):
    model = quantized()
    path = f"model.layers.1.{name}".rstrip(".")
    module, before = model.get_submodule(path), logits(model)

    def changed(out):
        return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

    def negate_input(_module, args, kwargs):
        (args[0] if args else kwargs["hidden_states"]).neg_()

    class Wrapper(torch.nn.Module):
        def forward(self, *args, **kwargs):
            assert "narrows_residual" not in kwargs
            return changed(module(*args, **kwargs))

    if kind == "hook":
        module.register_forward_hook(lambda _module, _inputs, out: changed(out))
    elif kind == "pre-hook":
        module.register_forward_pre_hook(negate_input, with_kwargs=True)
    elif kind == "forward":
        module.forward = lambda *args, inner=module.forward, **kwargs: changed(inner(*args, **kwargs))
    elif kind == "replaced":
        model.set_submodule(path, Wrapper())
    elif isinstance(module, narrows.nn.Linear):
        forward = {"forward": lambda layer, x: changed(narrows.nn.Linear.forward(layer, x))}
        module.__class__ = type("Subclass", (type(module),), forward)
    else:
        owner = original_class(module)
        monkeypatch.setattr(owner, "forward", lambda *args, inner=owner.forward, **kw: changed(inner(*args, **kw)))
    want = unfused(logits, model)
    assert relative_error(want, before) > 0.05
    assert relative_error(logits(model), want) < 0.015


def test_hidden_states_are_whole_from_the_first_call(unfused):
    model, ids = quantized(), torch.arange(9)[None]
    got = model(ids, output_hidden_states=True).hidden_states
    want = unfused(model, ids, output_hidden_states=True).hidden_states
    assert len(got) == 4
    assert all(relative_error(ours, theirs) < 0.015 for ours, theirs in zip(got, want, strict=True))


def test_blocks_may_be_repeated_cut_off_or_called_alone(unfused):
    model, x = quantized(use_cache=False), torch.randn(1, 5, 128)
    blocks = model.model.layers
    angles = model.model.rotary_emb(x, torch.arange(5)[None])
    want = unfused(blocks[0], x, position_embeddings=angles)
    assert relative_error(blocks[0](x, position_embeddings=angles), want) < 5e-3
    blocks[2] = blocks[0]
    for model.config.num_hidden_layers in (3, 2):
        assert relative_error(logits(model), unfused(logits, model)) < 0.015


def test_a_norm_with_an_added_bias_or_another_type_is_not_fused():
    model = quantized()
    narrows._hf._convert.add_bias(model.model.layers[0].input_layernorm, torch.randn(128))
    model.model.layers[1].input_layernorm.half()
    assert Kernels(model).names.count("rms_norm_quantize") == 4


def test_copies_stay_fused_and_a_backward_pass_raises():
    model = quantized()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin.model.layers[0], FusedBlock)
        assert Kernels(twin).names == Kernels(model).names
    with pytest.raises(RuntimeError, match="narrows"):
        model(torch.arange(4)[None]).logits.sum().backward()


def test_the_whole_model_compiles_to_one_graph(device):
    model, ids = quantized().to(device, torch.bfloat16), torch.arange(4, device=device)[None]
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
