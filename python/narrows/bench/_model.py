"""Cases of a whole language model: one step of decoding, or the pass over a prompt, in each scheme and in floats.

Every side but another library's runs through the decoder of `narrows generate`, with its projections fused, and on a
GPU compiled.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._hf._convert import quantize_model
from narrows._hf.loading._load import load_model
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES
from narrows.bench import _baselines, _checkout, _shapes, _timer
from narrows.bench._case import Baseline, Outcome, Result
from narrows.bench._formulas import relative_error
from narrows.bench._model_baselines import fuse_floats, quantize_dynamic

_FLOATS = {"cuda": ("bf16", torch.bfloat16), "cpu": ("float32", torch.float32)}
_SAME = "fused and run as ours is"
_BASELINES = {
    "cuda": {"bf16": Baseline("bfloat16_model", f"the float model, {_SAME}")},
    "cpu": {
        "float32": Baseline("float32_model", f"the float model, {_SAME}"),
        "dynamic_int8": Baseline("dynamic_int8_model", f"torch.ao's dynamic linear in the same layers, {_SAME}"),
    },
}
# Against transformers' own pass through the same layers. Each rounding that differs can flip codes in all later layers.
_FLOAT_LIMIT, _QUANTIZED_LIMIT, _CHECKPOINT_LIMIT = 0.05, 0.12, 0.25
# Another library's quantized model against the float one. It shows only that the library ran the right model.
_OTHER_LIMIT = 0.5
# Random weights attend to all tokens alike, and the values of many different tokens would cancel. So that a wrong cache
# shows in the logits, a context is made of few tokens, and a second check decodes a sequence of few.
_CONTEXT_TOKENS, _CHECKED_STEPS = 8, 8
# Ends the name of a side whose `lm_head` is quantized too.
_HEAD = "_head"


class _Work(NamedTuple):
    """A step of `batch` sequences whose last token completes `context`, or with no batch, a prompt of that length."""

    batch: int | None
    context: int

    def case_id(self, variant: str) -> str:
        return f"model/{variant}/" + (f"decode_B{self.batch}" if self.batch else f"prefill_T{self.context}")


class _Side(NamedTuple):
    """`make_decoder` takes a batch and a length. Its logits are checked against those of `model`."""

    model: Any
    make_decoder: Callable[[int, int], Any]


class ModelCases:
    def __init__(self, name: str | None) -> None:
        """`name` is a shape, a folder or a model on the Hub. None means the device's usual shape."""
        self._name = name

    def case_ids(self, device: torch.device) -> list[str]:
        cases = ((variant, work) for variant in _variants(device) for work in _works(device))
        # On the CPU, llama.cpp's prompts are compared with a quantized head too.
        head_batches = (1,) if device.type == "cuda" else (1, None)
        return [work.case_id(v) for v, work in cases if work.batch in head_batches or not v.endswith(_HEAD)]

    def measure(self, wanted: Collection[str], device: torch.device) -> Iterator[Result]:
        variants = [v for v in _variants(device) if any(work.case_id(v) in wanted for work in _works(device))]
        works = [work for work in _works(device) if any(work.case_id(v) in wanted for v in variants)]
        if not variants:
            return
        name = self._name or _shapes.DEFAULT_MODEL[device.type]
        works = _fitting(works, name)
        baselines = list(_BASELINES[device.type]) if _baselines.are_wanted() else []
        sides = list(dict.fromkeys(baselines + variants))
        outcomes: dict[str, Outcome] = {}
        # A GPU holds one model at a time. On the CPU all take turns, so that a noisy spell falls on each.
        for group in [[side] for side in sides] if device.type == "cuda" else [sides]:
            needed = [(s, w) for s in group for w in works if s in baselines or w.case_id(s) in wanted]
            outcomes |= _time_sides(name, needed, device)
            for side, work in ((s, w) for s in group for w in works if w.case_id(s) in wanted):
                times = {
                    _BASELINES[device.type][baseline]: outcomes[work.case_id(baseline)].us
                    for baseline in baselines
                    if side not in baselines
                }
                for other in _other_libraries(side, device):
                    outcome = outcomes.get(work.case_id(_beside(other, side)))
                    times[other.BASELINE] = None if outcome is None else outcome.us
                    if outcome is not None and outcome.us is None:
                        warnings.warn(f"leaving out {other.BASELINE.name}, whose logits are wrong", stacklevel=1)
                contenders = {baseline: us for baseline, us in times.items() if us is not None}
                case_id = work.case_id(side)
                yield Result(case_id, outcomes[case_id], contenders, model=name, tokens=work.batch or work.context)


def _variants(device: torch.device) -> list[str]:
    heads = (scheme + _HEAD for scheme in _shapes.MODEL_HEAD_SCHEMES)
    return [_FLOATS[device.type][0], *_shapes.MODEL_SCHEMES[device.type], *heads]


def _works(device: torch.device) -> list[_Work]:
    batches, context, prompt = _shapes.MODEL_WORK[device.type]
    return [*(_Work(batch, context) for batch in batches), _Work(None, prompt)]


def _other_libraries(side: str, device: torch.device) -> list[Any]:
    """Their classes of models, for the sides that have a quantized head as they do."""
    others = _checkout.other_libraries("CPU_MODEL") if device.type == "cpu" and side.endswith(_HEAD) else ()
    return [other for other in others if side.removesuffix(_HEAD) in other.TYPES]


def _beside(other: Any, side: str) -> str:
    return f"{other.BASELINE.name} for {side}"


def _fitting(works: list[_Work], name: str) -> list[_Work]:
    if name in _shapes.MODELS:
        return works
    from narrows._hf.loading._config import context_length, read_config
    from narrows.checkpoint._files import Files
    from narrows.checkpoint._read import Checkpoint

    checkpoint = Checkpoint(Files(name))
    checkpoint.require_float()
    limit = context_length(read_config(checkpoint))
    fitting = [work for work in works if work.context <= limit]
    if not fitting:
        raise ValueError(f"bench: {name} has a context of {limit} tokens, which is too short for these cases")
    if fitting != works:
        warnings.warn(f"leaving out the cases that need more than the model's {limit} tokens", stacklevel=1)
    return fitting


def _floats(name: str, device: torch.device) -> Any:
    dtype = _FLOATS[device.type][1]
    return (
        _random_model(name, dtype, device) if name in _shapes.MODELS else load_model(name, dtype=dtype, device=device)
    )


def _build(name: str, side: str, device: torch.device) -> Any:
    from narrows._hf.generation._graph_decoder import has_static_steps
    from narrows._hf.generation._shared_head import quantize_and_share_head

    dtype, head = _FLOATS[device.type][1], side.endswith(_HEAD)
    scheme = side.removesuffix(_HEAD) if head or side in SCHEMES else None
    shares = head and device.type == "cpu"
    if scheme is None:
        model = _floats(name, device)
    elif name in _shapes.MODELS:
        model = quantize_model(_floats(name, device), scheme, quantize_head=head and not shares)
    else:
        model = load_model(name, scheme=scheme, quantize_head=head and not shares, dtype=dtype, device=device)
    if shares and not quantize_and_share_head(model, QuantConfig(side.removesuffix(_HEAD), 128)):
        raise ValueError(f"bench: the head of {name} cannot be quantized")
    if not has_static_steps(model):
        raise ValueError(f"bench: {name} cannot decode from a static cache")
    if scheme is None:
        (quantize_dynamic if side == "dynamic_int8" else fuse_floats)(model)
    return model


def _random_model(shape: str, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**_shapes.MODELS[shape])
    config.initializer_range = config.hidden_size**-0.5
    with device, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)  # Every side gets the same weights.
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        # As large as what the blocks add. Under smaller embeddings they would amplify each other's rounding.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=config.num_hidden_layers**0.5)
    return model.eval()


@torch.inference_mode()
def _time_sides(name: str, cases: Sequence[tuple[str, _Work]], device: torch.device) -> dict[str, Outcome]:
    from narrows._hf.generation._generate import make_decoder

    gc.collect()  # torch.compile's frames may still hold the last model.
    models = {side: _build(name, side, device) for side in dict(cases)}
    sides = {side: _Side(model, functools.partial(make_decoder, model)) for side, model in models.items()}
    limits = {side: _limit(name, side) for side in sides}
    with contextlib.ExitStack() as stack:
        for side in models:
            for other in _other_libraries(side, device):
                if theirs := _baselines.attempt(other.BASELINE, functools.partial(_convert, other, name, side, stack)):
                    label = _beside(other, side)
                    sides[label], limits[label] = _Side(models["float32"], theirs.make_decoder), _OTHER_LIMIT
                    cases = [*cases, *((label, work) for each, work in cases if each == side)]
        return {
            work.case_id(side): Outcome.checked(us, error, limits[side])
            for work in dict.fromkeys(work for _, work in cases)
            for side, (us, error) in _time_work({s: sides[s] for s, w in cases if w == work}, work, device).items()
        }


def _convert(other: Any, name: str, side: str, stack: contextlib.ExitStack) -> Any:
    return other(_floats(name, torch.device("cpu")), side.removesuffix(_HEAD), stack)


def _limit(name: str, side: str) -> float:
    if name not in _shapes.MODELS:
        return _CHECKPOINT_LIMIT
    return _FLOAT_LIMIT if side in ("bf16", "float32") else _QUANTIZED_LIMIT


def _time_work(sides: dict[str, _Side], work: _Work, device: torch.device) -> dict[str, tuple[float, float]]:
    """Each side's time and error. A batch's sequences share all but their last token, and each has its own cache."""
    models = {side: model for side, (model, _) in sides.items()}
    vocabulary = next(iter(models.values())).config.get_text_config().vocab_size
    ids, short = (tokens.to(device) for tokens in _random_tokens(vocabulary, work))
    decoders, calls = {}, {}
    with contextlib.ExitStack() as stack:
        for side, (_, make_decoder) in sides.items():
            decoders[side] = decoder = make_decoder(len(ids), work.context)
            if work.batch:
                decoder.prefill(ids[:1, :-1])
                decoder.tokens.copy_(ids[:, -1:])
                decoder.position.fill_(work.context - 1)
            calls[side] = [decoder.step if work.batch else lambda decoder=decoder: decoder.prefill(ids)]
            if device.type == "cuda":
                stack.enter_context(decoder.compiled())
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))  # Every case has its own code.
        timings = _timer.time_each(calls, device, slow=not work.batch)
        checks = {side: [(ids[:1], logits[0].clone())] for side, (_, logits) in timings.items()}
        for side, decoder in decoders.items() if work.batch else ():
            checks[side].append((short[-1:], _decode(decoder, short)[-1]))
    errors = {side: torch.tensor([_error(models[side], *check) for check in checks[side]]) for side in models}
    return {side: (timings[side].us, errors[side].max().item()) for side in models}


def _random_tokens(vocabulary: int, work: _Work) -> tuple[Tensor, Tensor]:
    """The sequences to time, and short ones for the second check."""
    draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
    ids = draw(vocabulary, (work.batch or 1, work.context))
    if work.batch:
        ids[:, :-1] = ids[0, draw(min(_CONTEXT_TOKENS, work.context), (work.context - 1,))]
    return ids, draw(vocabulary, (len(ids), min(_CHECKED_STEPS, work.context)))


def _decode(decoder: Any, ids: Tensor) -> Tensor:
    """Starts again without a prompt, so each step must overwrite a stale entry, and must not read the later ones."""
    for position, tokens in enumerate(ids.split(1, 1)):
        decoder.tokens.copy_(tokens)
        decoder.position.fill_(position)
        logits: Tensor = decoder.step()
    return logits


def _error(model: Any, ids: Tensor, logits: Tensor) -> float:
    return relative_error(logits, model(ids, use_cache=False, logits_to_keep=1).logits[0, -1])
