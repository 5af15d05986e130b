"""Compare schemes with the float model on a text, to choose one."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from narrows._ops.schemes import DYNAMIC_SCHEMES, canonical_scheme
from narrows.checkpoint._entries import type_name
from narrows.cli._common import add_model_options, format_bytes, positive, print_table
from narrows.cli._scoring import Scorer
from narrows.cli._source import Source, add_model
from narrows.cli._text_file import open_text, read_tokens
from narrows.nn._module import schemes_in, weight_bytes

_WINDOW = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="UTF-8 text")
    parser.add_argument(
        "--scheme", nargs="+", action="extend", metavar="S", help=f"any of {', '.join(DYNAMIC_SCHEMES)} (default: all)"
    )
    parser.add_argument("--max-tokens", type=positive, metavar="N", help="use only the first N tokens (default: all)")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    chosen = list(dict.fromkeys(canonical_scheme(scheme) for scheme in arguments.scheme or ()))
    with open_text(arguments.text_file) as text:
        source = Source(arguments, chosen)
        windows = _windows(source, read_tokens(text, source.tokenizer, arguments.max_tokens))
    schemes = [] if source.is_quantized else chosen or list(DYNAMIC_SCHEMES)
    count = sum(len(window) for window in windows)
    print(f"{count} tokens in windows of {len(windows[0])}, on {source.device}", file=sys.stderr)

    scorer = Scorer(windows, heads_differ=arguments.quantize_head)
    rows = []
    # The bar is for terminals only.
    with tqdm(total=count * (1 + len(schemes)), unit="token", leave=False, disable=None) as bar:
        for scheme in [None, *schemes]:
            bar.set_description(scheme or "as stored")
            rows.append(_row(source, scheme, scorer, bar.update))
    print_table(("scheme", "perplexity", "KL divergence", "top-1 agreement", "weights"), rows, numeric=True)


def _windows(source: Source, tokens: list[int]) -> list[Tensor]:
    if len(tokens) < 2:
        raise ValueError(f"perplexity needs at least 2 tokens of text, got {len(tokens)}")
    source.check_tokens(tokens)
    windows = [window for window in torch.tensor(tokens).split(min(_WINDOW, source.context_length)) if len(window) > 1]
    # A model that starts every text with a special token needs it in every window. A first token is never scored.
    if tokens[0] == source.tokenizer.bos_token_id:
        for window in windows:
            window[0] = tokens[0]
    return windows


def _row(source: Source, scheme: str | None, scorer: Scorer, advance: Callable[[int], object]) -> tuple[str, ...]:
    """Holds one model, which is freed on return."""
    model = source.load(scheme)
    score = scorer.score(model, advance)
    # A quantized checkpoint has no float model to be compared with.
    distances = ("-", "-") if source.is_quantized else (f"{score.divergence:.5f}", f"{score.agreement:.1%}")
    return (
        "+".join(schemes_in(model)) or type_name(model.dtype),
        f"{score.perplexity:.3f}",
        *distances,
        format_bytes(weight_bytes(model)),
    )
