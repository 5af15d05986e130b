"""Each scheme in plain torch, sharing no code with narrows.

`PYTHONPATH=tests/python python -m support.simulation MODEL TEXT_FILE TOKENS` prints the figures to set beside
`narrows perplexity`'s.
"""

import copy
import sys
from pathlib import Path

import torch
import transformers

from support.tiny_models import SCHEMES


def _rounded(x, top, rows, columns):
    """`x` after a trip through codes up to `top`, with one scale for each tile."""
    height, width = x.shape
    padded = torch.nn.functional.pad(x, (0, -width % columns, 0, -height % rows))
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale = (tiles.abs().amax((1, 3), keepdim=True) / top).clamp(min=2**-126)
    scaled = (tiles / scale).clamp(-top, top)
    codes = scaled.to(torch.float8_e4m3fn).float() if top == 448 else scaled.round()
    return (codes * scale).reshape(padded.shape)[:height, :width]


def _two_level(w):
    group = next(size for size in (128, 64, 32) if w.shape[1] % size == 0)
    groups = w.unflatten(1, (-1, group))
    scale = torch.maximum(w.amax(1) / 7, -w.amin(1) / 8)[:, None, None] / 16
    weights = groups.abs() + groups.abs().mean(2, keepdim=True) / 2
    best, least = groups, torch.tensor(torch.inf)
    for step in range(1, 17):
        rounded = (groups / scale / step).round().clamp(-8, 7) * step * scale
        error = (weights * (rounded - groups).square()).sum(2, keepdim=True)
        best, least = torch.where(error < least, rounded, best), torch.minimum(error, least)
    return best.flatten(1) * (w.square().sum(1) / (w * best.flatten(1)).sum(1))[:, None]


def _weight(w, scheme):
    if scheme == "w4a8_dynamic":
        return _two_level(w)
    tile = {"fp8_per_tensor": w.shape, "fp8_block": (128, 128)}.get(scheme, (1, w.shape[1]))
    return _rounded(w, 448 if scheme.startswith("fp8") else 127, *tile).contiguous()


def _activations(x, scheme):
    rows = x.flatten(0, -2)
    top, width = 448 if scheme.startswith("fp8") else 127, 128 if scheme == "fp8_block" else rows.shape[1]
    return _rounded(rows, top, 1, width).reshape(x.shape)


def _experts(module, scheme):
    """The forward of transformers' experts. Every expert sees every token, and the weights pick among the results."""
    gate_up = torch.stack([_weight(w, scheme) for w in module.gate_up_proj.data])
    down = torch.stack([_weight(w, scheme) for w in module.down_proj.data])

    def forward(x, ids, weights):
        gate, up = (_activations(x, scheme) @ gate_up.mT).chunk(2, dim=2)
        results = _activations(torch.nn.functional.silu(gate) * up, scheme) @ down.mT
        return (weights[..., None] * results[ids, torch.arange(len(x))[:, None]]).sum(1)

    return forward


def simulated(model, scheme):
    """A copy of a float32 Llama-like model whose decoder layers round as `scheme` does, and multiply in float32."""
    model = copy.deepcopy(model)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = _weight(layer.weight.data, scheme)
            layer.register_forward_pre_hook(lambda _layer, inputs: _activations(inputs[0], scheme))
        elif hasattr(layer, "gate_up_proj"):
            layer.forward = _experts(layer, scheme)
    return model


def perplexity(model, ids):
    """Over windows of 1,024 of the tokens `ids`."""
    windows = [window[None] for window in ids.split(1024) if len(window) > 1]
    with torch.no_grad():
        total = sum(model(window, labels=window).loss * (window.numel() - 1) for window in windows)
    return (total / sum(window.numel() - 1 for window in windows)).exp().item()


def first_tokens(name, path, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer(path.read_text(encoding="utf-8"), split_special_tokens=True).input_ids[:count])


def main(name, path, count):
    ids = first_tokens(name, Path(path), int(count))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for scheme in SCHEMES:
        print(f"{scheme:16} {perplexity(simulated(model, scheme), ids):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
