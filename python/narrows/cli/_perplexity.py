"""Compare schemes with the float model on a text, to choose one."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from narrows._hf._bytes import format_bytes
from narrows._hf._text_file import cut_windows, open_text, read_tokens
from narrows._ops.schemes import DYNAMIC_SCHEMES, canonical_scheme
from narrows.checkpoint._entries import type_name
from narrows.cli._common import add_model_options, positive, print_table
from narrows.cli._scoring import Scorer
from narrows.cli._source import Source, add_model
from narrows.nn._module import schemes_in, weight_bytes

_WINDOW = 1024
# Each takes a pass over the text, so the others are left to `--scheme`.
_DEFAULT_SCHEMES = ("w8a8_dynamic", "w4a8_dynamic", "fp8_per_tensor", "fp8_per_channel", "fp8_block", "w4a16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="UTF-8 text")
    parser.add_argument(
        "--scheme",
        nargs="+",
        action="extend",
        metavar="S",
        help=f"any of {', '.join(DYNAMIC_SCHEMES)} (default for a float model: {', '.join(_DEFAULT_SCHEMES)})",
    )
    parser.add_argument("--max-tokens", type=positive, metavar="N", help="use only the first N tokens (default: all)")
    parser.add_argument(
        "--reference", metavar="FLOAT_MODEL", help="the float original of a quantized MODEL, to compare it with"
    )
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    chosen = list(dict.fromkeys(canonical_scheme(scheme) for scheme in arguments.scheme or ()))
    with open_text(arguments.text_file) as text:
        source = Source(arguments, chosen)
        windows = _windows(source, read_tokens(text, source.tokenizer, arguments.max_tokens))
    schemes = chosen or ([] if source.is_quantized else list(_DEFAULT_SCHEMES))
    runs = [(source, scheme) for scheme in [None, *schemes]]
    if arguments.reference is not None:
        runs.insert(0, (_reference(arguments, source), None))
    count = sum(len(window) for window in windows)
    print(f"{count} tokens in windows of {len(windows[0])}, on {source.device}", file=sys.stderr)

    scorer = Scorer(windows, heads_differ=bool(arguments.quantize_head) or source.is_quantized)
    rows = []
    # The bar is for terminals only.
    with tqdm(total=count * len(runs), unit="token", leave=False, disable=None) as bar:
        for each, scheme in runs:
            bar.set_description(scheme or "as stored")
            rows.append(_row(each, scheme, scorer, bar.update, is_compared=len(runs) > 1))
    print_table(("scheme", "perplexity", "KL divergence", "top-1 agreement", "weights"), rows, numeric=True)


def _reference(arguments: argparse.Namespace, source: Source) -> Source:
    if not source.is_quantized:
        raise ValueError(f"--reference is for a quantized MODEL, and {source.name} is a float one")
    own = {"model": arguments.reference, "revision": None, "device": str(source.device), "zero_points": False}
    reference = Source(argparse.Namespace(**vars(arguments) | own), [])
    if reference.is_quantized:
        raise ValueError(f"--reference must be a float model, and {reference.name} is quantized")
    if (reference.vocabulary, reference.tokenizer.get_vocab()) != (source.vocabulary, source.tokenizer.get_vocab()):
        raise ValueError(f"{reference.name} is not the original of {source.name}: their vocabularies differ")
    return reference


def _windows(source: Source, tokens: list[int]) -> list[Tensor]:
    if len(tokens) < 2:
        raise ValueError(f"perplexity needs at least 2 tokens of text, got {len(tokens)}")
    source.check_tokens(tokens)
    return cut_windows(tokens, min(_WINDOW, source.context_length), source.tokenizer.bos_token_id)


def _row(
    source: Source, scheme: str | None, scorer: Scorer, advance: Callable[[int], object], *, is_compared: bool
) -> tuple[str, ...]:
    """Holds one model, which is freed on return."""
    model = source.load(scheme)
    score = scorer.score(model, advance)
    distances = (f"{score.divergence:.5f}", f"{score.agreement:.1%}") if is_compared else ("-", "-")
    return (
        "+".join(schemes_in(model)) or type_name(model.dtype),
        f"{score.perplexity:.3f}",
        *distances,
        format_bytes(weight_bytes(model)),
    )
