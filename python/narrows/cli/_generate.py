"""Answer a prompt with a quantized model, or one that is quantized as it loads."""

import argparse
import sys
import time
import warnings

import torch

from narrows._ops.weight import DYNAMIC_SCHEMES
from narrows.checkpoint._entries import type_name
from narrows.cli._common import add_model_options, format_bytes, positive
from narrows.cli._source import Source, add_model
from narrows.nn._module import schemes_in, weight_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the user's message, or text to continue for a base model")
    parser.add_argument(
        "--scheme", metavar="S", help=f"{', '.join(DYNAMIC_SCHEMES)} (default: leave the model as it is)"
    )
    parser.add_argument("--max-new-tokens", type=positive, default=256, metavar="N", help="(default: 256)")
    parser.add_argument(
        "--no-compile",
        action="store_true",
        help="on a GPU, start sooner and decode more slowly",
    )
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_prompt(arguments.prompt)
    source = Source(arguments, [] if arguments.scheme is None else [arguments.scheme])
    prompt = _encode(source, arguments.prompt)
    limit = min(arguments.max_new_tokens, source.context_length - len(prompt))

    model = source.load(arguments.scheme)
    dtype = type_name(model.dtype)
    schemes = schemes_in(model)
    kind = f"{' and '.join(schemes)} with {dtype}" if schemes else dtype
    print(f"{kind} on {source.device}: {format_bytes(weight_bytes(model))} of weights", file=sys.stderr)

    from narrows._hf.generation._generate import static_decoding
    from narrows.cli._streamer import TimedStreamer

    streamer = TimedStreamer(source.tokenizer)
    ids = torch.tensor([prompt], device=source.device)
    decoding = static_decoding(model, len(prompt), limit, compile=not arguments.no_compile)
    with torch.inference_mode(), decoding as options:
        start = time.perf_counter()
        model.generate(  # type: ignore[operator]
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            streamer=streamer,
            tokenizer=source.tokenizer,
            **options,
        )
    print(_speed(len(prompt), start, streamer.times), file=sys.stderr)
    if len(streamer.times) == limit < arguments.max_new_tokens:
        warnings.warn(f"stopped at the end of the model's context of {source.context_length} tokens", stacklevel=1)


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()} text") from None


def _encode(source: Source, prompt: str) -> list[int]:
    from jinja2 import TemplateError

    tokenizer = source.tokenizer
    if tokenizer.chat_template:
        try:
            encoded = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        except TemplateError as error:
            raise ValueError(f"the model's chat template failed: {error}") from error
    else:
        encoded = tokenizer(prompt)
    tokens: list[int] = encoded["input_ids"]
    if not 0 < len(tokens) < source.context_length:
        raise ValueError(f"the prompt has {len(tokens)} tokens, and this model takes 1 to {source.context_length - 1}")
    source.check_tokens(tokens)
    return tokens


def _speed(prompt_tokens: int, start: float, times: list[float]) -> str:
    """The first new token comes with the prompt's pass, so decoding is timed from there."""
    text = f"prompt: {prompt_tokens} tokens in {times[0] - start:.2f} s; new tokens: {len(times)}"
    return text if len(times) < 2 else f"{text}, at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
