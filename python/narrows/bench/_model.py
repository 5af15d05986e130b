"""Cases of a whole language model: one step of decoding, or the pass over a prompt, in each scheme and in floats.

Every side runs through the `GraphDecoder` of `narrows generate`, with its projections fused, and on a GPU compiled.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._hf._convert import quantize_model
from narrows._hf.loading._load import load_model
from narrows._ops.schemes import DYNAMIC_SCHEMES
from narrows.bench import _baselines, _shapes, _timer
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


class ModelCases:
    def __init__(self, name: str | None) -> None:
        """`name` is a shape, a folder or a model on the Hub. None means the device's usual shape."""
        self._name = name

    def case_ids(self, device: torch.device) -> list[str]:
        cases = ((variant, work) for variant in _variants(device) for work in _works(device))
        return [work.case_id(variant) for variant, work in cases if work.batch == 1 or not variant.endswith(_HEAD)]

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
                contenders = {baseline: us for baseline, us in times.items() if us is not None}
                case_id = work.case_id(side)
                yield Result(case_id, outcomes[case_id], contenders, model=name, tokens=work.batch or work.context)


def _variants(device: torch.device) -> list[str]:
    return [_FLOATS[device.type][0], *DYNAMIC_SCHEMES, *(scheme + _HEAD for scheme in DYNAMIC_SCHEMES)]


def _works(device: torch.device) -> list[_Work]:
    batches, context, prompt = _shapes.MODEL_WORK[device.type]
    return [*(_Work(batch, context) for batch in batches), _Work(None, prompt)]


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


def _build(name: str, side: str, device: torch.device) -> Any:
    from narrows._hf.generation._graph_decoder import has_static_steps

    dtype, head = _FLOATS[device.type][1], side.endswith(_HEAD)
    scheme = side.removesuffix(_HEAD) if head or side in DYNAMIC_SCHEMES else None
    if name not in _shapes.MODELS:
        model = load_model(name, scheme=scheme, quantize_head=head, dtype=dtype, device=device)
    elif scheme is None:
        model = _random_model(name, dtype, device)
    else:
        model = quantize_model(_random_model(name, dtype, device), scheme, quantize_head=head)
    if not has_static_steps(model):
        raise ValueError(f"bench: {name} cannot decode from a static cache")
    if scheme is None:
        (quantize_dynamic if side == "dynamic_int8" else fuse_floats)(model)
    return model


def _random_model(shape: str, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**_shapes.MODELS[shape])
    config.initializer_range = config.hidden_size**-0.5
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    # As large as what the blocks add. Under smaller embeddings they would amplify each other's rounding.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=config.num_hidden_layers**0.5)
    return model.eval()


@torch.inference_mode()
def _time_sides(name: str, cases: Sequence[tuple[str, _Work]], device: torch.device) -> dict[str, Outcome]:
    gc.collect()  # torch.compile's frames may still hold the last model.
    models = {side: _build(name, side, device) for side in dict(cases)}
    return {
        work.case_id(side): Outcome.checked(us, error, _limit(name, side))
        for work in dict.fromkeys(work for _, work in cases)
        for side, (us, error) in _time_work({s: models[s] for s, w in cases if w == work}, work, device).items()
    }


def _limit(name: str, side: str) -> float:
    if name not in _shapes.MODELS:
        return _CHECKPOINT_LIMIT
    return _FLOAT_LIMIT if side in ("bf16", "float32") else _QUANTIZED_LIMIT


def _time_work(models: dict[str, Any], work: _Work, device: torch.device) -> dict[str, tuple[float, float]]:
    """Each side's time and error. A batch's sequences share all but their last token, and each has its own cache."""
    from narrows._hf.generation._graph_decoder import GraphDecoder

    vocabulary = next(iter(models.values())).config.get_text_config().vocab_size
    ids, short = (tokens.to(device) for tokens in _random_tokens(vocabulary, work))
    decoders, calls = {}, {}
    with contextlib.ExitStack() as stack:
        for side, model in models.items():
            decoders[side] = decoder = GraphDecoder(model, len(ids), work.context)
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
