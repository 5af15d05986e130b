"""The router's Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import torch
from engines import ON_GPU, in_new_process

import narrows

# Tokens, hidden size, experts, top-k, and whether the weights are normalized and the logits rounded.
CASES = [(1, 2048, 128, 8, True, True), (19, 200, 60, 6, False, False), (5, 64, 4, 4, True, True)]


def check_cases():
    from narrows.integrations.vllm._router_kernels import can_route, route

    # The interpreter cannot multiply bfloat16.
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
    torch.manual_seed(0)
    for tokens, hidden, experts, top_k, normalize, rounds in CASES:
        # Sums of these are exact in float32, in any order. Many are equal once they are rounded.
        x, gate = ((torch.randint(-32, 33, (rows, hidden)) / 64).to(dtype) for rows in (tokens, experts))
        gate[-1] = gate[0]
        logits = x.float() @ gate.float().T
        want = narrows.moe_route(logits.to(dtype) if rounds else logits, top_k=top_k, normalize=normalize)
        options = {"top_k": top_k, "normalize": normalize, "round_logits": rounds}
        x, gate = x.to(device), gate.to(device)
        assert can_route(x, gate)
        weights, ids = (result.cpu() for result in route(x, gate, None, **options))
        assert torch.equal(ids, want.topk_ids)
        torch.testing.assert_close(weights, want.topk_weights)

        padding = torch.arange(tokens) >= 3
        x[0], x[3:] = torch.nan, torch.inf
        weights, ids = (result.cpu() for result in route(x, gate, padding.to(device), **options))
        assert weights[0].isnan().all()
        assert len(set(ids[0].tolist()) & set(range(experts))) == top_k
        assert torch.equal(ids[1:], want.topk_ids.masked_fill(padding[:, None], -1)[1:])
        assert not weights[padding].any()
    return len(CASES)


def test_it_agrees_with_moe_route_and_skips_padding():
    assert in_new_process(check_cases) == len(CASES)
