"""Compares each layer of a vLLM model, on one rank, with narrows' operators on `QuantizedWeight.shard`."""

import torch
from ranks import loaded_model, run_model
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

import narrows
from narrows import QuantizedWeight
from narrows.nn._experts import join_experts

_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
_TOKENS = 5


def check_model(folder, ids, quantize=None, **options):
    """Returns the names of the quantized layers that were checked, and the logits.

    For a float checkpoint, `quantize` maps the names of weights to the schemes that they should get.
    """
    weights = narrows.load_weights(folder, device="cpu")
    weights |= {name: narrows.quantize_weight(weights[name], s, group_size=32) for name, s in (quantize or {}).items()}
    torch.manual_seed(0)
    checked = set()
    with loaded_model(folder, **options) as model:
        for layer in model.modules():
            if isinstance(layer, LinearBase) and hasattr(layer, "parts"):
                checked |= _check_linear(layer, weights)
            elif isinstance(layer, RoutedExperts):
                checked |= _check_experts(layer, weights)
        quantized = {name for name in checked if isinstance(weights[f"{name}.weight"], QuantizedWeight)}
        return quantized, run_model(model, ids) if ids else []


def _check_linear(layer, weights):
    parent, _, last = layer.prefix.rpartition(".")
    names = [f"{parent}.{part}" for part in _FUSED.get(last, [last])]
    if isinstance(layer, RowParallelLinear):
        inputs = torch.randn(_TOKENS, layer.input_size).chunk(layer.tp_size, 1)
        shares = [_share(weights, names[0], x, "row", rank, layer.tp_size) for rank, x in enumerate(inputs)]
        x, want = inputs[layer.tp_rank], sum(shares) if layer.reduce_results else shares[layer.tp_rank]
        bias = layer.bias if layer.tp_rank == 0 else None
        assert torch.equal(layer.quant_method.apply(layer, x, bias), shares[layer.tp_rank]), layer.prefix
    else:
        x = torch.randn(_TOKENS, layer.input_size)
        want = torch.cat([_column_share(layer, weights, name, x) for name in names], 1)
    got = layer(x)
    # Fusing FP8 layers may change the kernel, and with it the order of a float sum.
    torch.testing.assert_close(got[0] if layer.return_bias else got, want, msg=lambda text: f"{layer.prefix}: {text}")
    return set(names)


def _column_share(layer, weights, name, x):
    if name.endswith(("k_proj", "v_proj")) and layer.total_num_kv_heads == 1:
        return _share(weights, name, x, "column", 0, 1)
    return _share(weights, name, x, "column", layer.tp_rank, layer.tp_size)


def _share(weights, name, x, mode, rank, world_size):
    weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    if bias is not None:
        bias = bias.float().chunk(world_size)[rank] if mode == "column" else None if rank else bias.float()
    if isinstance(weight, QuantizedWeight):
        return narrows.linear(x, weight.shard(mode, rank, world_size), bias)
    return torch.nn.functional.linear(x, weight.float().chunk(world_size, int(mode == "row"))[rank], bias)


def _check_experts(layer, weights):
    """Expert parallelism gives each rank whole experts, and tensor parallelism a slice of them all."""
    count, rank, world_size = layer.global_num_experts, torch.distributed.get_rank(), torch.distributed.get_world_size()
    mine = torch.arange(count).chunk(world_size)[rank].tolist() if layer.use_ep else range(count)
    names = [f"{expert}.{part}_proj" for expert in mine for part in ("gate", "up", "down")]
    whole = join_experts(
        {
            f"{index // 3}.{name.partition('.')[2]}": narrows.nn.Linear(weights[f"{layer.layer_name}.{name}.weight"])
            for index, name in enumerate(names)
        },
        None,
    )
    gate_up, down = whole.gate_up_proj, whole.down_proj
    if not layer.use_ep:
        gate_up = gate_up.shard("column", rank, world_size, splits=[down.shape[2]] * 2)
        down = down.shard("row", rank, world_size)
    x, scores = torch.randn(_TOKENS, layer.hidden_size), torch.rand(_TOKENS, count)
    topk_weights, ids = scores.topk(2)
    ids[0] = -1  # Padding.
    want = narrows.fused_moe(x, gate_up, down, topk_weights, ids - mine[0])
    assert want.any()
    torch.testing.assert_close(layer.forward_modular(x, topk_weights, ids.int()), want)
    return {f"{layer.layer_name}.{name}" for name in names}
