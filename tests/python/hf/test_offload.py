"""Models that do not fit: experts in host memory, and the refusal of what cannot be placed at all."""

import copy
import gc

import pytest
import torch
from support.generation import generate
from support.moe import random_routing
from support.tiny_models import logits, tiny_model
from support.weights import random_parts

import narrows
from narrows._hf.generation._generate import Generator
from narrows._hf.loading import _placement
from narrows._hf.loading._placement import Placement, Sizes, packed_bytes
from narrows._ops.host_weight import HostWeight
from narrows.checkpoint._entries import LazyWeight
from narrows.nn._module import host_bytes, quantized_weights, weight_bytes

GB = 10**9
GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """A GPU with 78 of its 80 GB free, beside 100 GB of host memory."""
    monkeypatch.setattr(_placement, "gpu_memory", lambda _device: (78 * GB, 80 * GB))
    monkeypatch.setattr(_placement, "host_memory", lambda with_swap: 100 * GB)


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("sizes", "limit", "offloaded"),
    [
        (Sizes(77 * GB), None, 0),
        (Sizes(4 * GB, [GB] * 70), None, 0),
        (Sizes(4 * GB, [GB] * 71), None, 1),
        (Sizes(8 * GB, [4 * GB] * 40), None, 100),
        (Sizes(76 * GB, [GB] * 9), None, 9),
        (Sizes(4 * GB, [GB] * 20), 10 * GB, 14),
        (Sizes(4 * GB, [GB] * 80), 200 * GB, 6),
    ],
)
def test_experts_get_what_the_other_weights_and_a_reserve_leave(sizes, limit, offloaded, caplog):
    assert Placement("m", sizes, GPU, limit).offloaded == offloaded * GB
    assert ("stay in host memory" in caplog.text) == (offloaded > 0 and limit is None)


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("sizes", "device", "limit", "message"),
    [
        (Sizes(79 * GB), GPU, None, "does not fit cuda:0: its weights take 79.0 GB, and 78.0 GB are free"),
        (Sizes(9 * GB, [GB]), GPU, 8 * GB, "other than quantized experts take 9.00 GB, and the limit is 8.00 GB"),
        (Sizes(4 * GB, [GB] * 169, 2 * GB), GPU, None, "74.0 GB on cuda:0, its other weights take 101.0 GB, and 100.0"),
        (Sizes(GB, [GB] * 100), torch.device("cpu"), None, "its weights take 101.0 GB, and 100.0 GB are available"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_sizes(sizes, device, limit, message):
    with pytest.raises(ValueError, match=message):
        Placement("m", sizes, device, limit)


def make_experts(kind, device):
    shapes = ((4, 512, 256), (4, 256, 256))
    return narrows.nn.Experts(*(narrows.pack_weight(**random_parts(kind, shape, device)) for shape in shapes))


@pytest.mark.usefixtures("machine")
def test_each_weight_stays_on_the_gpu_while_there_is_room(monkeypatch):
    moved, blocks = [], [make_experts("mxfp4", "cpu") for _ in range(3)]
    monkeypatch.setattr(_placement, "HostWeight", lambda weight: moved.append(weight) or weight)
    size = weight_bytes(blocks[0])
    placement = Placement("m", Sizes(1000, [size] * 3), GPU, 1000 + size + blocks[1].down_proj.nbytes)
    for block in blocks:
        placement.place(block)
    assert moved == [blocks[1].gate_up_proj, blocks[2].gate_up_proj, blocks[2].down_proj]


@pytest.mark.parametrize(
    "kind", ["w8a8_dynamic", "w4a8_dynamic-int-32", "w4a16-zeros-32", "nvfp4", "mxfp4", "fp8_block", "fp8_block32"]
)
def test_the_estimate_of_a_weight_is_a_little_low(kind, device):
    parts = random_parts(kind, (256, 2048), device)
    weight, size = narrows.pack_weight(**parts), 32 if "-" in kind else None
    entry = LazyWeight(weight.shape, weight.scheme, None, size, has_zero_points="zero_point" in parts)
    assert 0.97 * weight.nbytes < packed_bytes(entry) <= weight.nbytes


def test_a_model_is_refused_before_a_weight_is_read(tmp_path, monkeypatch):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    options = {"scheme": "w8a8_dynamic", "dtype": torch.bfloat16, "device": "cpu"}
    size = weight_bytes(narrows.load_model(tmp_path, **options))
    monkeypatch.setattr(_placement, "host_memory", lambda with_swap: size)
    narrows.load_model(tmp_path, **options)
    monkeypatch.setattr(_placement, "host_memory", lambda with_swap: 0.9 * size)
    monkeypatch.delattr("narrows._ops.quant_config.QuantConfig.quantize")
    with pytest.raises(ValueError, match=r"does not fit in host memory: its weights take [\d.]+ kB"):
        narrows.load_model(tmp_path, **options)


@pytest.mark.parametrize("size", ["40", "lots", -1, 0.5, True])
def test_a_bad_bound_is_named(size):
    with pytest.raises(ValueError, match="max_gpu_memory must be a number of bytes"):
        narrows.load_model("absent", max_gpu_memory=size)


@pytest.mark.parametrize("kind", ["mxfp4_fp8", "w4a16-zeros-128", "w8a8_dynamic", "fp8_block"])
def test_experts_in_host_memory_give_the_same_bits(kind, gpu):
    experts = make_experts(kind, gpu)
    on_host, before = copy.deepcopy(experts), torch.cuda.memory_allocated()
    on_host.gate_up_proj, on_host.down_proj = HostWeight(experts.gate_up_proj), HostWeight(experts.down_proj)
    assert torch.cuda.memory_allocated() <= before
    for tokens in (1, 40, 600):
        weights, ids = random_routing(tokens, 2, 4, gpu)
        x = torch.randn(tokens, 256, device=gpu).bfloat16() / 16
        assert torch.equal(on_host(x, ids, weights), experts(x, ids, weights))
    assert torch.equal(on_host.cpu().down_proj.dequantize(), experts.down_proj.dequantize().cpu())


def test_pinned_memory_is_given_back(gpu):
    weight = HostWeight(narrows.quantize_weight(torch.randn(2048, 2048, device=gpu), "w8a8_dynamic"))
    pinned = weight._pinned
    assert pinned.is_pinned()
    del weight
    gc.collect()
    assert not pinned.is_pinned()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_model_with_half_of_its_experts_on_the_host(family, gpu, tmp_path):
    tiny_model(family, hidden_size=256, num_hidden_layers=4).bfloat16().save_pretrained(tmp_path / "float")
    whole = narrows.load_model(tmp_path / "float", scheme="mxfp4", device=gpu)
    experts = sum(weight.nbytes for weight in quantized_weights(whole) if len(weight.shape) == 3)
    limit = weight_bytes(whole) - experts // 2
    split = narrows.load_model(tmp_path / "float", scheme="mxfp4", device=gpu, max_gpu_memory=limit)
    assert 0.35 * experts < host_bytes(split) < 0.65 * experts
    assert torch.equal(logits(split), logits(whole))
    ids = torch.arange(5, device=gpu)[None]
    got, want = (generate(Generator(model, None, compile=False), ids, 6) for model in (split, whole))
    assert got.is_static
    assert torch.equal(got.logits, want.logits)
    split.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(narrows.load_model(tmp_path / "saved", device=gpu)), logits(whole))
