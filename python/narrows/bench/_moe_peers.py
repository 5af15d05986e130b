"""What torch, DeepGEMM and Humming offer in place of `fused_moe` on a GPU.

None has the whole operator. All get the choices already sorted, and none weights and sums the experts' results.
A pair is a token with one of its choices, numbered `token · top_k + choice`.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrows._ops.quantize import quantize
from narrows.bench import _humming, _peers
from narrows.bench._formulas import relative_error, swiglu
from narrows.bench._row import Peer
from narrows.bench._timer import Call

_GROUPED = Peer("grouped_mm", "torch's two grouped bfloat16 products alone, on tokens that are already sorted")
_ALONE = "DeepGEMM's two grouped FP8 products alone, on tokens that are already sorted and quantized"
_CONTIGUOUS = Peer("deep_gemm_contiguous", _ALONE, ("sgl-deep-gemm",))
_MASKED = Peer("deep_gemm_masked", _ALONE, ("sgl-deep-gemm",))
_HUMMING = "Humming's quantization, products and SwiGLU, without sorting the choices or summing their results"
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1 + __expf(-a)) * b"}
_BLOCK = 128
_CHECKED_PAIRS = 8


class _Routing:
    """The pairs that have an expert here, in the order of their experts."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.ids = ids
        chosen, order = ids.flatten().long().sort(stable=True)
        self.experts, self.pairs = chosen[chosen >= 0], order[chosen >= 0]
        self.counts = self.experts.bincount(minlength=experts)

    @property
    def tokens(self) -> Tensor:
        return self.pairs // self.ids.shape[1]

    def padded_counts(self, multiple: int) -> Tensor:
        return self.counts + -self.counts % multiple

    def places(self, sizes: Tensor) -> Tensor:
        """Each pair's row, where the experts have so many rows each."""
        gaps = sizes - self.counts
        return torch.arange(len(self.pairs), device=sizes.device) + (gaps.cumsum(0) - gaps)[self.experts]


class MoePeers:
    """Keeps each peer's form of the float weights `[experts, N, K]` from row to row."""

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        self._weights = (gate_up, down)
        self._humming_layers = cache(self._make_humming_layers)

    def calls(self, scheme: str, x: Tensor, routings: Tensor) -> _peers.PeerCalls:
        """A call for each of `routings`, `[calls, tokens, top_k]`."""
        if not _peers.are_wanted():
            return {}
        work = [_Routing(ids, len(self._weights[0])) for ids in routings]
        makers: dict[Peer, Callable[[Tensor, list[_Routing]], _peers.Contender]] = {
            _GROUPED: self._grouped_mm,
            _CONTIGUOUS: partial(self._deep_gemm, masked=False),
            _MASKED: partial(self._deep_gemm, masked=True),
        }
        for number, form in enumerate(_humming.FORMS):
            if scheme.startswith(form.scheme_prefix):
                for layout in ("indexed", "grouped"):
                    peer = Peer(f"humming_{form.name}_{layout}", _HUMMING, _humming.PACKAGES)
                    makers[peer] = partial(self._humming, number, indexed=layout == "indexed")
        calls: _peers.PeerCalls = {}
        for peer, make in makers.items():
            calls |= _peers.checked(peer, partial(make, x, work))
        return calls

    def _error(
        self,
        routing: _Routing,
        places: Tensor,
        outputs: Sequence[Tensor],
        expect: Callable[[int, int], Sequence[Tensor]],
    ) -> float:
        """`expect` gives the rows of `outputs` from an expert and a position in the routing."""
        errors = [
            relative_error(output.flatten(0, -2)[places[at]], row)
            for at in torch.linspace(0, len(places) - 1, _CHECKED_PAIRS).long().tolist()
            for output, row in zip(outputs, expect(int(routing.experts[at]), at), strict=True)
        ]
        return float(torch.tensor(errors).max())

    def _products_alone(
        self, calls: list[Call], inputs: list[Tensor], routing: _Routing, places: Tensor
    ) -> _peers.Contender:
        def expect(expert: int, at: int) -> list[Tensor]:
            return [w[expert] @ rows[places[at]] for w, rows in zip(self._weights, inputs, strict=True)]

        return _peers.Contender(calls, partial(self._error, routing, places, expect=expect), _peers.LIMIT_8_BITS)

    def _random_inputs(self, rows: int) -> list[Tensor]:
        return [w.new_empty(rows, w.shape[2]).normal_() for w in self._weights]

    def _grouped_mm(self, _x: Tensor, work: list[_Routing]) -> _peers.Contender:
        inputs = self._random_inputs(max(len(routing.pairs) for routing in work))

        def products(ends: Tensor) -> list[Tensor]:
            return [functional.grouped_mm(a, w.mT, offs=ends) for a, w in zip(inputs, self._weights, strict=True)]

        calls: list[Call] = [partial(products, routing.counts.cumsum(0).int()) for routing in work]
        return self._products_alone(calls, inputs, work[-1], work[-1].places(work[-1].counts))

    @cached_property
    def _fp8_weights(self) -> list[tuple[Tensor, ...]]:
        return [tuple(quantize(w, "fp8", granularity=(_BLOCK, _BLOCK))) for w in self._weights]

    def _deep_gemm(self, _x: Tensor, work: list[_Routing], *, masked: bool) -> _peers.Contender:
        """In the masked layout every expert has as many rows as the busiest. In the other each has whole blocks."""
        import deep_gemm

        deep_gemm.set_pdl(True)
        sizes = torch.stack([routing.padded_counts(_BLOCK) for routing in work])
        if masked:
            sizes.fill_(sizes.max())
        inputs = self._random_inputs(int(sizes.sum(1).max()))

        def operands(rows: int) -> list[tuple[Tensor, Tensor]]:
            shape = (sizes.shape[1], -1) if masked else (rows,)
            pairs = [quantize(a[:rows].unflatten(0, shape), "fp8", granularity=_BLOCK) for a in inputs]
            return [(codes, scale.mT.contiguous().mT) for codes, scale in pairs]

        def products(rows: list[tuple[Tensor, Tensor]], *layout: Any) -> list[Tensor]:
            gemm = deep_gemm.fp8_m_grouped_gemm_nt_masked if masked else deep_gemm.m_grouped_fp8_gemm_nt_contiguous
            outputs = [w.new_empty(*a[0].shape[:-1], w.shape[1]) for a, w in zip(rows, self._weights, strict=True)]
            for a, w, output in zip(rows, self._fp8_weights, outputs, strict=True):
                gemm(a, w, output, *layout)
            return outputs

        calls: list[Call] = []
        operands_of = cache(operands)
        for routing, size in zip(work, sizes, strict=True):
            rows = int(size.sum())
            if masked:
                layout: tuple[Any, ...] = (routing.counts.int(), -(-len(routing.pairs) // len(size)))
            else:
                layout = (size.new_full((rows,), -1).index_put((routing.places(size),), routing.experts).int(),)
            calls.append(partial(products, operands_of(rows), *layout))
        return self._products_alone(calls, inputs, work[-1], work[-1].places(sizes[-1]))

    def _make_humming_layers(self, form_number: int) -> list[tuple[Any, ...]]:
        copies = [_humming.layer_copies(_humming.FORMS[form_number], w) for w in self._weights]
        return list(zip(*copies, strict=False))

    def _humming(self, form_number: int, x: Tensor, work: list[_Routing], *, indexed: bool) -> _peers.Contender:
        make = _humming_indexed if indexed else _humming_grouped
        rows = sum(len(routing.pairs) for routing in work) // len(work)
        calls = [
            make(layers, x, routing, rows) for layers, routing in zip(cycle(self._humming_layers(form_number)), work)
        ]
        last = work[-1]

        def expect(expert: int, at: int) -> list[Tensor]:
            return [self._weights[1][expert] @ swiglu(self._weights[0][expert] @ x[last.tokens[at]])]

        error = partial(self._error, last, last.pairs if indexed else last.places(last.counts), expect=expect)
        return _peers.Contender(calls, error, _humming.FORMS[form_number].limit)


def _humming_call(
    layers: tuple[Any, ...], x: Tensor, inputs: Sequence[dict[str, Any]], products: Sequence[dict[str, Any]]
) -> list[Tensor]:
    """`inputs` and `products` are each layer's options for its two kernels."""
    from humming.forward import may_process_input

    for layer, activation, input_options, options in zip(layers, ({}, _SWIGLU), inputs, products, strict=True):
        by_column = options["compute_config"]["use_m_major_input_scale"]
        x, group_scales, token_scales = may_process_input(
            layer.humming_config, x, m_major_scale=by_column, **activation, **input_options
        )
        x = layer(x, input_scale=token_scales if group_scales is None else group_scales, **options)
    return [x]


def _humming_indexed(layers: tuple[Any, ...], x: Tensor, routing: _Routing, rows: int) -> Call:
    """The products gather their rows by lists of pairs, which are padded to their tiles."""
    products = []
    for layer, top_k in zip(layers, (routing.ids.shape[1], 1), strict=True):
        options = _humming.options(layer, rows, "indexed")
        tile = options["tuning_config"]["block_shape"][0]
        sizes = routing.padded_counts(tile)
        listed = sizes.new_full((int(sizes.sum()),), routing.ids.numel())
        lists = {
            "sorted_ids": listed.index_put((routing.places(sizes),), routing.pairs).int(),
            "expert_ids": torch.repeat_interleave(sizes // tile).int(),
            "num_tokens_padded": sizes.sum().int(),
        }
        products.append({**options, **lists, "top_k": top_k, "valid_shape_m": rows})
    return partial(_humming_call, layers, x, ({}, {}), products)


def _humming_grouped(layers: tuple[Any, ...], x: Tensor, routing: _Routing, rows: int) -> Call:
    """The first quantization writes each token to its experts' rows."""
    places = (
        torch.full_like(routing.ids, -1).flatten().index_put((routing.pairs,), routing.places(routing.counts).int())
    )
    inputs = (
        {"layout": "scatter", "scatter_idx": places.view_as(routing.ids)},
        {"num_valid_tokens": routing.counts.sum(0, keepdim=True).int()},
    )
    layout = {"expert_layout": functional.pad(routing.counts.cumsum(0), (1, 0)), "valid_shape_m": rows}
    products = [_humming.options(layer, rows, "grouped_contiguous") | layout for layer in layers]
    return partial(_humming_call, layers, x, inputs, products)
