"""Models that vLLM compiles as it does for a GPU: with Inductor, in pieces between the calls of attention."""

import json
import shutil

import pytest
import torch
from four_bits import float_gpt_oss, write_gpt_oss
from ranks import engine_config, loaded_model, logits, run_model
from support import checkpoints as stored
from support.tiny_models import relative_error, tiny_model
from vllm import ir
from vllm.compilation.counter import compilation_counter
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode

from narrows.integrations.vllm._fusion import install_fusion

IDS = list(range(3, 120, 9))
# The operators of one block. A GEMM with a star takes quantized input.
ATTENTION = ["rms_norm_quantize", "linear*", "attend", "linear"]
DENSE = [*ATTENTION, "rms_norm_quantize", "linear*", "gated_quantize", "linear*"]
MIXTURE = [*ATTENTION, "rms_norm_quantize", "vllm_route", "fused_moe*"]


def as_for_a_gpu(config):
    """Undoes what vLLM's CPU platform chooses."""
    compilation = config.compilation_config
    compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
    compilation.splitting_ops, compilation.compile_sizes = ["tests::attend"], []
    compilation.pass_config.eliminate_noops = True
    compilation.inductor_compile_config["cpp.enable_kernel_profile"] = True


def compiled_run(folder, cache, **options):
    """The logits, what ran (with "inductor" for a generated kernel), and how many graphs had to be compiled."""
    torch.compiler.reset()
    compiled = compilation_counter.num_inductor_compiles
    with pytest.MonkeyPatch.context() as patch, ir.enable_torch_wrap(True), torch.compiler.set_stance("default"):
        patch.setenv("VLLM_CACHE_ROOT", str(cache))
        patch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # It is only for vLLM's GPU kernels.
        with loaded_model(folder, as_for_a_gpu, dtype="bfloat16", enforce_eager=False, **options) as model:
            run_model(model, IDS[:5])  # The graphs must serve other numbers of tokens than they were traced with.
            with torch.profiler.profile(record_shapes=True) as profile:
                result = run_model(model, IDS)
    steps = filter(None, map(_step, sorted(profile.events(), key=lambda event: event.time_range.start)))
    return result, list(steps), compilation_counter.num_inductor_compiles - compiled


def _step(event):
    namespace, _, name = event.name.rpartition("::")
    if namespace in ("narrows", "tests"):
        is_nested = event.cpu_parent is not None and event.cpu_parent.name == event.name
        return None if is_nested else name + "*" * (name in ("linear", "fused_moe") and bool(event.input_shapes[1]))
    return "inductor" if "cpp_fused" in name else None


def check(groups, folder, want, **options):
    """Returns all the steps."""
    ((got, steps, _),) = groups[1](compiled_run, folder, folder / "cache", **options)
    assert [step for step in steps if step != "inductor"] == want
    (unfused,) = groups[1](logits, folder, IDS, dtype="bfloat16", **options)
    assert relative_error(torch.tensor(got), torch.tensor(unfused)) < 0.05
    return steps


def save(folder, family):
    model = tiny_model(family)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # They start out all alike, where a mix-up would not show.
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "scheme", "block"),
    [("llama", "w8a8_dynamic", DENSE), ("qwen3", "fp8_block", DENSE), ("qwen3_moe", "w4a8_dynamic", MIXTURE)],
    ids=["llama", "qwen3", "qwen3_moe"],
)
def test_nothing_runs_between_our_operators_from_one_attention_to_the_next(groups, tmp_path, family, scheme, block):
    save(tmp_path, family)
    steps = check(groups, tmp_path, 2 * block, additional_config={"narrows": {"scheme": scheme}})
    chain = block[3:] + block[:2]
    assert steps[steps.index("attend") + 1 :][: len(chain)] == chain


def test_gemmas_norms_and_gelu(groups, tmp_path):
    save(tmp_path, "gemma2")
    check(groups, tmp_path, 2 * DENSE)


def test_what_cannot_be_fused_is_left_alone(groups, tmp_path):
    """The first norm has a bias, and the last layer is static. Gate and up cannot be joined, but share their input."""
    encoders = {"down_proj": stored.ascend_static, "up_proj": stored.ascend_w4a8}
    stored.write(
        tmp_path,
        lambda layer: encoders.get(layer.rpartition(".")[2], stored.ascend_dynamic),
        family="qwen3",
        extra={"model.layers.0.input_layernorm.bias": torch.randn(128)},
        num_hidden_layers=1,
    )
    check(groups, tmp_path, ["linear", "attend", "linear", "rms_norm_quantize", "linear*", "linear", "linear"])


@pytest.mark.parametrize(
    ("family", "scheme", "block"),
    [
        ("qwen3", "w4a16", ["linear", "attend", "linear", "linear", "linear"]),
        ("qwen3_moe", "nvfp4", ["linear", "attend", "linear", "vllm_route", "fused_moe"]),
        ("qwen3", "fp8_block32", DENSE),
        ("qwen3_moe", "mxfp4_fp8", MIXTURE),
    ],
    ids=["w4a16", "nvfp4", "fp8_block32", "mxfp4_fp8"],
)
def test_only_layers_that_quantize_their_input_are_fused(groups, tmp_path, family, scheme, block):
    tiny_model(family, num_hidden_layers=1).save_pretrained(tmp_path)
    check(groups, tmp_path, block, additional_config={"narrows": {"scheme": scheme}})


def test_experts_whose_scales_rule_out_fp8_activations_are_not_fused(groups, tmp_path):
    model = float_gpt_oss(num_hidden_layers=1)
    model.model.layers[0].mlp.experts.gate_up_proj.data[:, :32] *= 2**-20
    write_gpt_oss(tmp_path, model)
    check(
        groups, tmp_path, ["attend", "vllm_route", "fused_moe"], additional_config={"narrows": {"scheme": "mxfp4_fp8"}}
    )


def test_the_compile_cache_keeps_the_fusion_and_tells_schemes_apart(groups, tmp_path):
    def run(encode):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        torch.manual_seed(0)
        stored.write(tmp_path / "model", lambda _: encode, family="qwen3", num_hidden_layers=1)
        return groups[1](compiled_run, tmp_path / "model", tmp_path / "cache")[0]

    first, again, other = run(stored.ascend_dynamic), run(stored.ascend_dynamic), run(stored.ascend_w4a8)
    assert again[:2] == first[:2]
    assert again[2] == 0 < min(first[2], other[2])
    assert relative_error(torch.tensor(other[0]), torch.tensor(first[0])) < 0.3


def keys_and_calls(folder):
    """The compile keys without any pass, with ours, and with ours and the user's; and what the user's was given."""
    keys, seen = [], []
    for users_pass, install in ((None, False), (None, True), (CallableInductorPass(seen.append, "theirs"), True)):
        as_for_a_gpu(config := engine_config(folder))
        settings = config.compilation_config.inductor_compile_config
        settings |= {"post_grad_custom_post_pass": users_pass} if users_pass else {}
        if install:
            install_fusion(config)
        keys.append(json.dumps(config.compilation_config.compile_factors()))
    (graph := torch.fx.Graph()).output(None)
    settings["post_grad_custom_post_pass"](graph)
    return len(set(keys)), seen == [graph]


def test_a_users_pass_still_runs_and_the_compile_key_covers_both(groups, tmp_path):
    save(tmp_path, "qwen3")
    assert groups[1](keys_and_calls, tmp_path) == [(3, True)]
