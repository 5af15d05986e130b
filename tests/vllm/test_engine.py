"""What only a whole engine shows, and in part only on a GPU: CUDA graphs, an FP8 cache, sleep mode and LoRA."""

import json
import shutil

import torch
from engines import PROMPTS, complete, error, in_new_process, needs_gpu, start_engine
from safetensors.torch import save_file
from support import checkpoints as stored
from support.tiny_models import tiny_model

# FlashAttention's usual head size.
SIZES = {"hidden_size": 256, "head_dim": 128}
# For log-probabilities. A model that lacks what is tested must be FAR away, or the test would show nothing.
CLOSE, FAR = 0.08, 0.25
INT8 = stored.compressed_tensors(stored.config_group({}))


def reload(engine, folder):
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def save(folder, family, **options):
    model = tiny_model(family, **SIZES | options)
    model.save_pretrained(folder)
    return model


def dummy_then_reloaded(folder):
    engine = start_engine(folder, load_format="dummy")
    dummy, tensors = complete(engine), stored.stored_tensors(folder)
    engine.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors.items())})
    return dummy, complete(engine)


def test_dummy_weights_run_and_a_trainer_replaces_them(tmp_path):
    model = save(tmp_path, "qwen3")
    dummy, reloaded = in_new_process(dummy_then_reloaded, tmp_path)
    assert error(reloaded, model) < CLOSE < FAR < error(dummy, model) < float("inf")


def slept_and_reloaded(first, second):
    engine = start_engine(first, enable_sleep_mode=True)
    # vLLM fails if less memory is free after it falls asleep, which another process on the GPU can bring about.
    memory = torch.accelerator.get_memory_info()
    torch.accelerator.get_memory_info = lambda *_: memory
    results = [complete(engine)]
    engine.sleep(level=1)
    engine.wake_up()
    results.append(complete(engine))
    engine.sleep(level=2)
    engine.wake_up()
    reload(engine, second)
    return *results, complete(engine)


@needs_gpu
def test_sleep_keeps_the_weights_and_a_reload_reaches_the_graphs(tmp_path):
    folders = tmp_path / "first", tmp_path / "second"
    first, second = (
        stored.write(folder, lambda _: stored.ascend_dynamic, family="qwen3_moe", **SIZES).model for folder in folders
    )
    before, woken, reloaded = in_new_process(slept_and_reloaded, *folders)
    assert error(before, first) < CLOSE
    assert woken == before
    assert error(reloaded, second) < CLOSE < FAR < error(reloaded, first)


def reserved_while_loading(folder):
    from narrows.integrations.vllm._loader import NarrowsLoader

    peaks, load_model = [], NarrowsLoader.load_model

    def load_and_measure(*arguments, **options):
        model = load_model(*arguments, **options)
        peaks.append(torch.cuda.max_memory_reserved())
        return model

    NarrowsLoader.load_model = load_and_measure
    start_engine(folder, enable_sleep_mode=True, enforce_eager=True)
    return peaks


@needs_gpu
def test_the_pool_of_sleep_mode_reserves_little_more_than_the_experts(tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 768, "num_experts": 16, "num_hidden_layers": 12}
    int8_bytes = save(tmp_path, "qwen3_moe", dtype="bfloat16", **sizes).num_parameters()
    (peak,) = in_new_process(reserved_while_loading, tmp_path)
    print(f"reserved {peak / int8_bytes:.2f} times the weights")
    assert 1 < peak / int8_bytes < 1.4


def with_both_caches(calibrated, uncalibrated):
    engine = start_engine(calibrated, kv_cache_dtype="fp8", attention_backend="TRITON_ATTN", enforce_eager=True)
    before = complete(engine)
    reload(engine, uncalibrated)
    return before, complete(engine)


@needs_gpu
def test_calibrated_scales_keep_large_values_in_an_fp8_cache(tmp_path):
    """The values grow far beyond E4M3's range, and the output projection undoes that."""
    calibrated, uncalibrated, gain = tmp_path / "calibrated", tmp_path / "uncalibrated", 2**14
    model = stored.write(calibrated, lambda _: stored.plain(127), INT8, family="qwen3", **SIZES).model
    tensors, layers = stored.stored_tensors(calibrated), [f"model.layers.{layer}.self_attn" for layer in range(2)]
    gains = {f"{layer}.{name}_proj.weight_scale": by for layer in layers for name, by in (("v", gain), ("o", 1 / gain))}
    stored.edit_tensors(calibrated, {name: tensors[name] * by for name, by in gains.items()})
    shutil.copytree(calibrated, uncalibrated)
    for folder, scales in ((calibrated, {"k": 1 / 64, "v": gain / 128}), (uncalibrated, {"k": 1.0, "v": 1.0})):
        stored.edit_tensors(folder, {f"{at}.{x}_scale": torch.tensor(scales[x]) for at in layers for x in scales})
    good, clipped = in_new_process(with_both_caches, calibrated, uncalibrated)
    assert error(good, model) < CLOSE < FAR < error(clipped, model)


def write_adapter(folder, model, projections, rank=8):
    """In PEFT's format. Also merges it into `model`."""
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(projections) and isinstance(layer, torch.nn.Linear):
            a, b = torch.randn(rank, layer.in_features) / 16, torch.randn(layer.out_features, rank) / 16
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            layer.weight.data += b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": projections}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def without_and_with_adapter(folder, adapter):
    from vllm.lora.request import LoRARequest

    engine = start_engine(folder, enable_lora=True, max_lora_rank=8)
    return complete(engine), complete(engine, lora_request=LoRARequest("adapter", 1, str(adapter)))


def test_lora(tmp_path):
    folder, adapter = tmp_path / "model", tmp_path / "adapter"
    base = save(folder, "qwen3")
    merged = type(base).from_pretrained(folder)
    write_adapter(adapter, merged, ("q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"))
    plain, adapted = in_new_process(without_and_with_adapter, folder, adapter)
    assert error(plain, base) < CLOSE
    assert error(adapted, merged) < CLOSE < FAR < error(adapted, base)


def alone_and_together(folder):
    options = {"additional_config": {"narrows": {"scheme": "fp8_per_tensor"}}, "attention_backend": "TRITON_ATTN"}
    engine = start_engine(folder, **options)
    return [complete(engine, [prompt])[0] for prompt in PROMPTS], complete(engine)


@needs_gpu
def test_batch_invariance(tmp_path):
    model = save(tmp_path, "qwen3", hidden_size=1024, intermediate_size=4096, num_hidden_layers=1)
    alone, together = in_new_process(alone_and_together, tmp_path, VLLM_BATCH_INVARIANT="1")
    assert alone == together
    assert error(together, model) < 2 * CLOSE  # FP8 has four bits of precision.
