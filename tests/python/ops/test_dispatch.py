"""Every operator under torch's tracers, modes and transforms, and on tensors that are not plain."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from support.operators import OPERATORS
from support.operators.common import tensors_in
from support.tensors import FLOAT_TYPES, assert_same
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import narrows

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]

RUNNING = [name for name, operator in OPERATORS.items() if not operator.loads]
WRITING = [name for name in RUNNING if OPERATORS[name].writes]
MAKING_WEIGHTS = {"quantize_weight": "w", "pack_weight": "scale", "build_weight": "first", "MlaWeights": "kv_up"}
NO_GRADIENT = "has no gradient"


class Call:
    """A valid call, as a function of its tensors. It returns the results and the tensors that were written."""

    def __init__(self, name, device, seed=0):
        self.operator = OPERATORS[name]
        self.arguments = self.operator.draw(seed, device)
        self.names = [name for name, x in self.arguments.items() if isinstance(x, torch.Tensor)]

    def __call__(self, *tensors):
        return tuple(self.operator.run(self.arguments | dict(zip(self.names, tensors, strict=True))))

    def tensors(self, change=lambda x: x):
        """Fresh copies, with `change` applied to the floats that are only read."""
        return [
            change(x.clone()) if x.dtype in FLOAT_TYPES and name not in self.operator.writes else x.clone()
            for name, x in zip(self.names, map(self.arguments.get, self.names), strict=True)
        ]

    def assert_equals(self, function, change=lambda x: x, reference=lambda x: x):
        for got, want in zip(function(*self.tensors(change)), self(*self.tensors(reference)), strict=True):
            assert_same(got.detach(), want)


class Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *tensors):
        return self.call(*tensors)


TRACERS = {
    "make_fx": lambda call, tensors: make_fx(call)(*tensors),
    "make_fx_symbolic": lambda call, tensors: make_fx(call, tracing_mode="symbolic", _allow_non_fake_inputs=True)(
        *tensors
    ),
    "jit": lambda call, tensors: torch.jit.trace(Module(call), tuple(tensors), check_trace=False),
    "export": lambda call, tensors: torch.export.export(Module(call), tuple(tensors), strict=False).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", RUNNING)
def test_a_trace_runs_on_other_values(device, name, tracer):
    call = Call(name, device)
    call.assert_equals(TRACERS[tracer](call, call.tensors(lambda x: x / 2)))


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    __torch_dispatch__ = FunctionLog.__torch_function__


@pytest.mark.parametrize("kind", [FunctionLog, DispatchLog])
@pytest.mark.parametrize("name", RUNNING)
def test_modes_see_the_call(device, name, kind):
    call, mode = Call(name, device), kind()
    mode.seen = []

    def observed(*tensors):
        with mode:
            return call(*tensors)

    call.assert_equals(observed)
    assert any(function.startswith(f"narrows.{name}") for function in mode.seen)


class Doubled(torch.Tensor):
    """Its value is twice what its memory holds, and only its __torch_dispatch__ knows that."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, half):
        tensor = torch.Tensor._make_subclass(cls, half)
        tensor.half_value = half
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, _types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.half_value * 2, (args, kwargs or {}))
        return function(*args, **kwargs)


def zero_view(x):
    """A tensor of zeros that has no memory, at an offset."""
    return torch._efficientzerotensor((2, *x.shape), dtype=x.dtype, device=x.device)[1]


# How to make a tensor that is not plain, and the plain tensor of its value.
ODD_TENSORS = {
    "negated": (lambda x: torch._neg_view(-x), lambda x: x),
    "zero": (zero_view, torch.zeros_like),
    "subclass": (Doubled, lambda x: x * 2),
}


@pytest.mark.parametrize("kind", ODD_TENSORS)
@pytest.mark.parametrize("name", RUNNING)
def test_tensors_are_read_by_value(device, name, kind):
    call = Call(name, device)

    def plain_results(*tensors):
        return [x.clone() for x in call(*tensors)]

    call.assert_equals(plain_results, *ODD_TENSORS[kind])


def test_a_conjugate_is_never_read_as_its_memory(device):
    z, weight = torch.randn(3, 64, dtype=torch.complex64, device=device), random_weight(device)
    assert_same(narrows.linear(z.conj().imag, weight), narrows.linear(-z.imag, weight))
    with pytest.raises(ValueError):
        narrows.linear(z.conj(), weight)


def random_weight(device, scheme="w8a8_dynamic"):
    return narrows.quantize_weight(torch.randn(64, 64, device=device), scheme)


@pytest.mark.parametrize("kind", ["negated", "zero"])
def test_a_lazy_view_is_not_written(device, kind):
    cache = ODD_TENSORS[kind][0](torch.zeros(1, 4, 16, device=device))
    with pytest.raises(ValueError, match="cache is written in place"):
        narrows.write_cache(torch.ones(1, 16, device=device), cache, torch.zeros(1, dtype=torch.int32, device=device))


def test_transforms(device):
    x, weight = torch.randn(2, 3, 64, device=device), random_weight(device)
    bias = torch.nn.Parameter(torch.randn(64, device=device))
    want = narrows.linear(x, weight, bias).detach()
    for transform in (torch.func.vmap, torch.func.functionalize):
        assert_same(transform(lambda rows: narrows.linear(rows, weight, bias))(x).detach(), want)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: torch.device("cpu")], ids=["direct", "dispatched"])
@pytest.mark.parametrize("name", WRITING)
def test_a_write_counts_as_a_new_version(device, name, mode):
    operator, written = OPERATORS[name], 0
    for seed in range(4):
        arguments = operator.draw(seed, device)
        versions = {key: x._version for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        with mode():
            operator.function(**arguments)
        changed = {key for key, version in versions.items() if arguments[key]._version != version}
        assert changed == versions.keys() & set(operator.writes)
        written += len(changed)
    assert written


def made_weight(name, device, change):
    arguments = OPERATORS[name].draw(0, device)
    result = OPERATORS[name].function(**arguments | {MAKING_WEIGHTS[name]: change(arguments[MAKING_WEIGHTS[name]])})
    if name != "MlaWeights":
        return result.dequantize()
    like, (_, _, latent, rotary) = arguments["kv_up"], result._sizes
    hidden, slots = like.new_ones(1, arguments["qkv_down"].shape[1]), torch.zeros(1, dtype=torch.int32, device=device)
    return narrows.mla_preprocess(hidden, result, None, None, slots, like.new_zeros(1, 1, latent + rotary)).q


@pytest.mark.parametrize("kind", ["negated", "zero"])
@pytest.mark.parametrize("name", MAKING_WEIGHTS)
def test_weights_are_made_from_the_value_of_a_lazy_view(device, name, kind):
    assert_same(*(made_weight(name, device, change) for change in ODD_TENSORS[kind]))


@pytest.mark.parametrize("name", MAKING_WEIGHTS)
def test_weights_are_not_made_from_a_subclass_that_hides_its_value(device, name):
    with pytest.raises(ValueError, match=r"must be a plain tensor, got a Doubled"):
        made_weight(name, device, Doubled)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_cannot_make_a_weight_but_can_read_one(device, tracer):
    w, weight = torch.randn(64, 64, device=device), random_weight(device)
    with pytest.raises(ValueError, match="cannot be made while tracing"):
        TRACERS[tracer](lambda w: narrows.quantize_weight(w, "w8a8_dynamic").dequantize(), [w])
    assert_same(TRACERS[tracer](lambda x: weight.dequantize() + x, [w * 2])(w), weight.dequantize() + w)


def test_weights_are_not_made_from_fake_or_batched_tensors(device):
    with FakeTensorMode(), pytest.raises(ValueError, match="got a FakeTensor"):
        random_weight(device)
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.vmap(lambda w: narrows.quantize_weight(w, "fp8_block").dequantize())(torch.ones(2, 4, 4))


def test_compiled_code_makes_a_weight_from_each_calls_values(device):
    def round_trip(w):
        return narrows.quantize_weight(w * 2, "w8a8_dynamic").dequantize()

    compiled = torch.compile(round_trip, backend="eager")
    for w in torch.randn(2, 8, 64, device=device):
        assert_same(compiled(w), round_trip(w))


def float_results(call, function):
    """Those that depend on an input that needs a gradient. They have the same values as without one."""
    call.assert_equals(function, torch.Tensor.requires_grad_)
    tensors = call.tensors(torch.Tensor.requires_grad_)
    inputs = [x for x in tensors if x.requires_grad]
    results = [y for y in function(*tensors) if y.is_floating_point() and not any(y is x for x in inputs)]
    return inputs, results if inputs else []


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", RUNNING)
def test_the_forward_pass_runs_and_the_backward_pass_raises(device, name, compiled):
    call = Call(name, device)
    torch.compiler.reset()
    function = torch.compile(call, backend="aot_eager") if compiled else call
    inputs, results = float_results(call, function)
    for result in results:
        with pytest.raises(RuntimeError, match=f"narrows.{name}.* {NO_GRADIENT}"):
            torch.autograd.grad(result.float().sum() + inputs[0].sum(), inputs, retain_graph=True, allow_unused=True)


def residual_block(device):
    weight = random_weight(device)
    return (lambda x: x + narrows.linear(x.sin(), weight)), torch.randn(3, 64, device=device)


def test_a_trace_has_no_gradient_either(device):
    block, x = residual_block(device)
    for tracer in TRACERS.values():
        y = tracer(block, [x])(x.clone().requires_grad_())
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            y.sum().backward()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_no_derivative_skips_an_operator(device, compiled):
    block, x = residual_block(device)
    torch.compiler.reset()
    block = torch.compile(block, backend="aot_eager") if compiled else block
    block(x)

    def dual():
        with torch.no_grad(), forward_ad.dual_level():
            return block(forward_ad.make_dual(x, x))

    derivatives = [dual]
    if not compiled:
        derivatives += [lambda: torch.func.jvp(block, (x,), (x,)), lambda: torch.func.jacrev(block)(x)]
    for derivative in derivatives:
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            derivative()


def test_gradients_that_do_not_cross_an_operator_are_right(device):
    block, x = residual_block(device)
    scale = torch.ones(64, device=device, requires_grad=True)
    (block(x.clone().requires_grad_()) * scale).sum().backward(inputs=[scale])
    assert_same(scale.grad, block(x).sum(0))
    assert_same(torch.func.grad(lambda scale: (block(x) * scale).sum())(scale).detach(), block(x).sum(0))
    assert_same(torch.func.jvp(lambda scale: block(x) * scale, (scale,), (scale,))[1].detach(), block(x))


def test_a_write_that_autograd_cannot_record_is_refused_first(device):
    pool, slots = torch.zeros(2, 1, 4, 16, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"cache, so call it under torch\.no_grad"):
        narrows.write_cache(torch.ones(1, 16, device=device, requires_grad=True), pool.unbind()[0], slots)
    assert not pool.any()


def through_torch_save(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = [copy.copy, copy.deepcopy, through_torch_save, lambda thing: pickle.loads(pickle.dumps(thing))]


@pytest.mark.parametrize("name", OPERATORS)
def test_results_pickle(device, name):
    for seed in range(6):
        result = OPERATORS[name].function(**OPERATORS[name].draw(seed, device))
        for copier in [] if isinstance(result, torch.Tensor) else COPIERS:
            twin = copier(result)
            assert type(twin) is type(result)
            for got, want in zip(tensors_in(twin), tensors_in(result), strict=True):
                assert_same(got, want)


@pytest.mark.parametrize("dtype", ["fp8", "mxfp8"])
def test_fp8_codes_pickle(device, dtype):
    quantized = narrows.quantize(torch.randn(3, 64, device=device), dtype)
    for copier in COPIERS:
        assert_same(narrows.dequantize(*copier(quantized), dtype), narrows.dequantize(*quantized, dtype))


def test_a_plan_pickles_for_its_own_release(device):
    q, lengths = torch.zeros(1, 1, 4, 128, dtype=torch.int8, device=device), torch.tensor([9], device=device).int()
    plan = narrows.indexer_plan(q, lengths)
    inputs = (q, q.new_zeros(1, 9, 128), q.new_ones(1, 1, 4).float(), *[lengths.float()] * 2)
    for each in (plan, *(copier(plan) for copier in COPIERS)):
        assert narrows.indexer_topk(*inputs, topk=1, seq_lens=lengths, plan=each).indices.item() == 0
    version = narrows.__version__.encode()
    with pytest.raises(ValueError, match="make it again"):
        pickle.loads(pickle.dumps(plan).replace(version, b"9" * len(version)))


def test_a_builder_pickles_between_pieces(device):
    w = torch.randn(2, 6, 128)
    builder = narrows.WeightBuilder("fp8_block", [2, 4], 128, num_experts=2, device=device)
    for expert, part, piece in ((0, 0, w[0, :2]), (0, 1, w[0, 2:]), (1, 0, w[1, :2])):
        builder.add(piece, part, expert=expert)
    for copier in COPIERS:
        twin = copier(builder)
        twin.add(w[1, 2:], 1, expert=1)
        assert_same(twin.finish().dequantize(), narrows.quantize_weight(w.to(device), "fp8_block").dequantize())
