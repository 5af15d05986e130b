"""A pass of vLLM's compiler, which fuses a norm or a gated activation with the quantization in the GEMM after it.

It runs after vLLM's own fusions, and before vLLM lowers its norm operators. What it does not match stays as it is.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass, enable_fake_mode
from vllm.config import CompilationMode
from vllm.ir.ops import fused_add_rms_norm, rms_norm
from vllm.platforms import current_platform

from narrows._ops.linear import accepts_quantized
from narrows._ops.weight import QuantizedWeight
from narrows.integrations.vllm import _graph
from narrows.integrations.vllm._graph import arguments, as_matrix, before_reshapes, call, reshape, unpack, value

_aten, _narrows = torch.ops.aten, torch.ops.narrows
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": functools.partial(nn.functional.gelu, approximate="tanh"),
}
# The graph knows a weight only by its descriptor. These are the schemes of the weights that take quantized input.
_schemes: dict[tuple[int, ...], str] = {}


def register_weight(weight: QuantizedWeight) -> None:
    if accepts_quantized(weight):
        _schemes[weight._descriptor] = weight.scheme


def is_compiled(vllm_config: Any) -> bool:
    compilation = vllm_config.compilation_config
    return bool(compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor")


def install_fusion(vllm_config: Any) -> None:
    """Before the model is built, which copies these settings. They are part of the key of vLLM's compile cache."""
    settings, key = vllm_config.compilation_config.inductor_compile_config, current_platform.pass_key
    if is_compiled(vllm_config) and not isinstance(settings.get(key), FusionPass):
        settings[key] = FusionPass(settings.get(key))


class FusionPass(InductorPass):  # type: ignore[misc]
    """vLLM has room for one custom pass, so this one runs the user's first."""

    def __init__(self, users_pass: Any) -> None:
        self._users_pass = users_pass

    def uuid(self) -> str:
        sources = [inspect.getsource(inspect.getmodule(member)) for member in (FusionPass, _graph.call)]  # type: ignore[arg-type]
        return str(self.hash_source(*sources, "" if self._users_pass is None else str(self._users_pass.uuid())))

    def __call__(self, graph: Graph) -> None:
        if self._users_pass is not None:
            self._users_pass(graph)
        graph.eliminate_dead_code()
        for node in list(graph.nodes):
            # Fusing one GEMM also replaces the others that share its input.
            if not node._erased and (gemm := _Gemm.of(node)) and not _fuse_norm(gemm):
                _fuse_activation(gemm)
        graph.eliminate_dead_code()


class _Gemm(NamedTuple):
    """A call of `linear` or `fused_moe` on floats, which could take them quantized."""

    node: Node
    scheme: str
    # The storage and the descriptor of the weight that the step before should prefetch.
    prefetch: tuple[Node | None, list[int]]
    # The nodes that give its input, as `before_reshapes` lists them.
    sources: list[Node]

    @staticmethod
    def of(node: Node) -> "_Gemm | None":
        if node.target not in (_narrows.linear.default, _narrows.fused_moe.default):
            return None
        x, x_scale, storage, descriptor = list(arguments(node).values())[:4]
        scheme = _schemes.get(tuple(descriptor))
        if x_scale is not None or scheme is None or storage.op != "placeholder":
            return None
        sources = before_reshapes(x)
        if not all(map(_graph.can_reshape_to, (node, sources[-1]))):
            return None
        # Which experts will run is not known yet.
        prefetch = (storage, descriptor) if node.target == _narrows.linear.default else (None, [])
        return _Gemm(node, scheme, prefetch, sources)

    def take(self, codes: Node, scale: Node) -> None:
        """Replaces the call with one on these matrices."""
        graph, result = self.node.graph, value(self.node)
        changed = arguments(self.node) | {"x": codes, "x_scale": scale, "out_dtype": result.dtype}
        with graph.inserting_before(self.node):
            self.node.replace_all_uses_with(reshape(call(graph, self.node.target, *changed.values()), result.shape))
        graph.erase_node(self.node)


class _Norm(NamedTuple):
    """`rms_norm_quantize`'s arguments, and the nodes whose results it would give."""

    # The first node of the pattern.
    start: Node
    x: Node
    residual: Node | None
    weight: Node
    weight_offset: float
    eps: float
    sums: list[Node]

    @staticmethod
    def of(normalized: Node) -> "_Norm | None":
        is_first_result = normalized.target is operator.getitem and normalized.args[1] == 0
        node = normalized.all_input_nodes[0] if is_first_result else normalized
        if node.target != (fused_add_rms_norm if is_first_result else rms_norm).torch_op:
            return None
        given = arguments(node)
        if given["weight"] is None or given["variance_size"] is not None:
            return None
        weight, offset = _without_offset(given["weight"])
        start, x, residual = node, given["x"], given.get("x_residual")
        sums = [user for user in node.users if is_first_result and user.args[1] == 1]
        if residual is None and _is_residual_add(total := before_reshapes(x)[-1]):  # As transformers' models have it.
            start, (x, residual), sums = total, total.args, [total]
        is_plain = weight.op == "placeholder" and value(weight).shape == value(x).shape[-1:]
        if not is_plain or (residual is not None and not _graph.are_alike(x, residual)):
            return None
        return _Norm(start, x, residual, weight, offset, given["epsilon"], sums)


def _is_residual_add(node: Node) -> bool:
    is_sum = node.target == _aten.add.Tensor and not node.kwargs and all(isinstance(x, Node) for x in node.args)
    are_tensors = is_sum and all(isinstance(x.meta["val"], Tensor) for x in node.all_input_nodes)
    return are_tensors and all(_graph.are_alike(node, x) for x in node.all_input_nodes) and _graph.can_reshape_to(node)


def _without_offset(weight: Node) -> tuple[Node, float]:
    """Gemma's norms multiply by `weight.float() + 1`."""
    if weight.target != _aten.add.Tensor or weight.kwargs or not isinstance(offset := weight.args[1], int | float):
        return weight, 0.0
    if value(weight).dtype != torch.float32:
        return weight, 0.0
    stored = weight.all_input_nodes[0]
    is_widened = stored.target == torch.ops.prims.convert_element_type.default
    return stored.all_input_nodes[0] if is_widened else stored, float(offset)


def _fuse_norm(first: _Gemm) -> bool:
    normalized = first.sources[-1]
    if (norm := _Norm.of(normalized)) is None:
        return False
    graph = normalized.graph
    candidates = filter(None, map(_Gemm.of, graph.nodes))
    gemms = [gemm for gemm in candidates if gemm.sources[-1] is normalized and gemm.scheme == first.scheme]
    keep = _has_other_readers(gemms)
    with graph.inserting_before(norm.start):
        operands = (as_matrix(norm.x), norm.weight, norm.residual and as_matrix(norm.residual))
        options = (keep, norm.eps, norm.weight_offset, first.scheme, *first.prefetch)
        codes, scale, *floats = unpack(call(graph, _narrows.rms_norm_quantize.default, *operands, *options))
        for old, new in [*((total, floats[0]) for total in norm.sums), *([(normalized, floats[-1])] if keep else [])]:
            old.replace_all_uses_with(reshape(new, value(old).shape))
    for gemm in gemms:
        gemm.take(codes, scale)
    return True


def _fuse_activation(gemm: _Gemm) -> None:
    product = gemm.sources[-1]
    if product.target != _aten.mul.Tensor or _has_other_readers([gemm]):
        return
    graph, like = product.graph, value(product)
    for activation in _ACTIVATIONS:
        inputs: dict[Node, Node] = {}
        if _graph.match(_trace_gated(activation, like.ndim, like.shape[-1], like.dtype), product, inputs):
            (gate_up,) = inputs.values()
            if value(gate_up).dtype == like.dtype and value(gate_up).shape[-1] == 2 * like.shape[-1]:
                with graph.inserting_before(product):
                    options = (activation, math.inf, gemm.scheme, *gemm.prefetch)
                    codes, scale = unpack(call(graph, _narrows.gated_quantize.default, as_matrix(gate_up), *options))
                gemm.take(codes, scale)
            return


def _has_other_readers(gemms: list[_Gemm]) -> bool:
    """Whether the floats that these GEMMs read are needed elsewhere too, as by a router or by LoRA."""
    sources = {node for gemm in gemms for node in gemm.sources}
    readers = sources | {gemm.node for gemm in gemms}
    return any(user not in readers for node in sources for user in node.users)


@functools.cache
@enable_fake_mode  # type: ignore[untyped-decorator]
def _trace_gated(activation: str, ndim: int, width: int, dtype: torch.dtype) -> Any:
    """vLLM's gated activations are plain torch, which each release of torch decomposes in its own way."""

    def gated(gate_up: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](gate_up[..., :width]) * gate_up[..., width:]

    example = torch.empty(*[2] * (ndim - 1), 2 * width, dtype=dtype, device="cpu")
    return fwd_only(gated, [example]).graph.output_node().all_input_nodes[0]
