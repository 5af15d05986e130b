"""Cases of `mla_preprocess`: DeepSeek V3's sizes, int8 projections, a combined cache, and `q_down`."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.mla_preprocess import MlaWeights, mla_preprocess
from narrows._ops.weight import pack_weight
from narrows.bench import _baselines, _shapes, _timer
from narrows.bench._case import Baseline, Outcome, Result
from narrows.bench._formulas import normalize, relative_error
from narrows.bench._machine import roofline_us

_EAGER = Baseline("torch", "the same formula in eager torch, with torch._int_mm")
_PAGE = 64
# A sum that rounds the other way moves a code of the next product.
_ERROR_LIMIT = 5e-3
# On a GPU, torch._int_mm takes no fewer tokens.
_FEWEST_TOKENS = 17


class _Layer(NamedTuple):
    down: Tensor
    down_scale: Tensor
    q_norm: Tensor
    up: Tensor
    up_scale: Tensor
    kv_norm: Tensor
    keys: Tensor

    @classmethod
    def random(cls, heads: int, device: torch.device) -> "_Layer":
        hidden, rank, latent, rotary, plain = _shapes.MLA_SIZES

        def projection(n: int, k: int) -> tuple[Tensor, Tensor]:
            codes = torch.randint(-127, 128, (n, k), dtype=torch.int8, device=device)
            return codes, (torch.rand(n, device=device) + 0.5) / (73 * k**0.5)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device)

        down, up = projection(rank + latent + rotary, hidden), projection(heads * (plain + rotary), rank)
        return cls(*down, normal(rank), *up, normal(latent), normal(heads, plain, latent) / plain**0.5)

    def pack(self) -> MlaWeights:
        down = pack_weight(self.down, self.down_scale, "w8a8_dynamic")
        up = pack_weight(self.up, self.up_scale, "w8a8_dynamic")
        return MlaWeights(down, self.q_norm, up, self.kv_norm, self.keys.flatten(0, 1), num_heads=len(self.keys))


class _Tokens(NamedTuple):
    hidden: Tensor
    cos: Tensor
    sin: Tensor
    slots: Tensor
    cache: Tensor

    @classmethod
    def random(cls, count: int, device: torch.device) -> "_Tokens":
        hidden, _, latent, rotary, _ = _shapes.MLA_SIZES
        phases = torch.rand(count, rotary // 2, device=device) * 2 * torch.pi
        cache = torch.zeros(count // _PAGE + 1, _PAGE, latent + rotary, dtype=torch.bfloat16, device=device)
        slots = torch.randperm(len(cache) * _PAGE, device=device)[:count]
        return cls(
            torch.randn(count, hidden, dtype=torch.bfloat16, device=device), phases.cos(), phases.sin(), slots, cache
        )


def _project(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    step = x.abs().amax(1, keepdim=True) / 127
    quantized = (x / step).half().round().to(torch.int8)
    if x.is_cuda and len(x) < _FEWEST_TOKENS:
        quantized = torch.nn.functional.pad(quantized, (0, 0, 0, _FEWEST_TOKENS - len(x)))
    return (torch._int_mm(quantized, codes.T)[: len(x)] * scale * step).bfloat16()


def _formula(layer: _Layer, tokens: _Tokens) -> tuple[Tensor, Tensor, Tensor]:
    def rotate(v: Tensor) -> Tensor:
        a, b, cos, sin = v[..., 0::2], v[..., 1::2], tokens.cos[:, None], tokens.sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()

    heads, plain, latent = layer.keys.shape
    rank = len(layer.q_norm)
    y = _project(tokens.hidden.float(), layer.down, layer.down_scale)
    u = normalize(y[:, :rank], layer.q_norm)
    w = _project(u, layer.up, layer.up_scale).unflatten(1, (heads, -1))
    folded = torch.bmm(w[..., :plain].transpose(0, 1), layer.keys).transpose(0, 1)
    c = normalize(y[:, rank : rank + latent], layer.kv_norm).bfloat16()
    tokens.cache.flatten(0, 1)[tokens.slots] = torch.cat([c, rotate(y[:, None, rank + latent :])[:, 0]], 1)
    return torch.cat([folded, rotate(w[..., plain:])], 2), u.bfloat16(), tokens.cache


def _ours(weights: MlaWeights, tokens: _Tokens) -> tuple[Tensor, Tensor | None, Tensor]:
    result = mla_preprocess(tokens.hidden, weights, *tokens[1:], return_q_down=True)
    return result.q, result.q_down, tokens.cache


def _case_id(heads: int, count: int) -> str:
    return f"mla_preprocess/w8a8_dynamic/H{heads}_T{count}"


def case_ids(device: torch.device) -> list[str]:
    return [_case_id(heads, count) for heads in _shapes.MLA_HEADS[device.type] for count in _shapes.MLA_TOKENS]


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    for heads in _shapes.MLA_HEADS[device.type]:
        if counts := [count for count in _shapes.MLA_TOKENS if _case_id(heads, count) in wanted]:
            nbytes = sum(part.nbytes for part in _Layer.random(heads, device))
            layers = _timer.cold_copies(partial(_Layer.random, heads, device), nbytes)
            packed = [layer.pack() for layer in layers]
            yield from (_measure(layers, packed, count, device) for count in counts)


def _measure(layers: list[_Layer], packed: list[MlaWeights], count: int, device: torch.device) -> Result:
    tokens = _Tokens.random(count, device)
    inputs, theirs = ([tokens._replace(cache=tokens.cache.clone()) for _ in layers] for _ in range(2))
    ours = [partial(_ours, *pair) for pair in zip(packed, inputs, strict=True)]
    want = _formula(layers[-1], tokens)

    def error(got: Any) -> float:
        return float(torch.tensor([relative_error(*pair) for pair in zip(got, want, strict=True)]).max())

    def contender(formula: Callable[[_Layer, _Tokens], object]) -> _baselines.Contender:
        calls = [partial(formula, *pair) for pair in zip(layers, theirs, strict=True)]
        return _baselines.Contender(calls, error, _baselines.LIMIT_8_BITS)

    baselines = _baselines.checked(_EAGER, partial(contender, _formula))
    if device.type == "cuda":
        baselines |= _baselines.checked(_baselines.COMPILED, lambda: contender(_baselines.compiled(_formula)))
    timings = _baselines.time_beside({None: ours}, baselines, device)
    layer = layers[0]
    nbytes = sum(part.nbytes for part in (*layer, tokens.hidden, *want[:2]))
    # A bfloat16 product takes as long as two in 8 bits.
    operations = 2 * count * (layer.down.numel() + layer.up.numel() + 2 * layer.keys.numel())
    return Result(
        _case_id(len(layer.keys), count),
        Outcome.checked(timings[None].us, error(ours[-1]()), _ERROR_LIMIT),
        _baselines.times(timings),
        roofline_us(device, nbytes, operations),
    )
