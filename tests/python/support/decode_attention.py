"""The definition of a decode step's attention. Running this file checks the Triton kernels on the CPU's interpreter."""

import torch


def reference(qkv, keys, values, position, cos, sin, scale, norms, _overlap=None):
    batch, kv_heads, _, width = keys.shape
    place, heads = int(position), qkv.view(batch, -1, 1, width).float()
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norms:
        q, k = (torch.rms_norm(x, [width], w.float(), norms[2]) for x, w in zip((q, k), norms, strict=False))
    q, k = (x * cos[place] + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin[place] for x in (q, k))
    keys[:, :, place], values[:, :, place] = k[:, :, 0], v[:, :, 0]
    seen = [x[:, :, : place + 1].float().repeat_interleave(q.shape[1] // kv_heads, 1) for x in (keys, values)]
    return ((q @ seen[0].mT * scale).softmax(-1) @ seen[1]).flatten(1).to(qkv.dtype)


def check(device, dtype, batch, heads, kv_heads, width, length, places, *, normalize):
    from narrows._hf.generation._decode_attention import OVERLAPS, decode_attention

    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    angles = 3 * random(length, width // 2).repeat(1, 2)
    norms = (random(width), random(width), 0.1) if normalize else None
    for place in places:
        qkv, caches = random(batch, (heads + 2 * kv_heads) * width), random(2, batch, kv_heads, length, width)
        caches[..., place:, :] = torch.nan
        ours, options = caches.clone(), (torch.tensor([place], device=device), angles.cos(), angles.sin())
        got = decode_attention(qkv, *ours, *options, width**-0.5, norms)
        for overlap in OVERLAPS[1:] if qkv.is_cuda else ():
            assert torch.equal(decode_attention(qkv, *ours, *options, width**-0.5, norms, overlap), got)
        want = reference(qkv, *caches, *options, width**-0.5, norms)
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(ours, caches, rtol=step, atol=1e-5, equal_nan=True)
        assert (got.float() - want.float()).norm() < 2 * step * want.float().norm()


def check_silu_and_mul(device, dtype):
    from narrows._hf.generation._silu_and_mul import silu_and_mul

    gate_up = (4 * torch.randn(3, 1, 2 * 1100, device=device)).to(dtype)
    gate, up = gate_up.float().chunk(2, -1)
    torch.testing.assert_close(silu_and_mul(gate_up), (torch.nn.functional.silu(gate) * up).to(dtype))


if __name__ == "__main__":
    torch.manual_seed(0)
    check_silu_and_mul("cpu", torch.float16)
    check("cpu", torch.float16, 1, 10, 2, 32, 200, (0, 63, 64, 199), normalize=True)
    check("cpu", torch.float16, 3, 2, 2, 16, 300, (299,), normalize=False)
    check("cpu", torch.float16, 1, 20, 1, 16, 16, (7,), normalize=False)
