"""Measures how far the predictions of a model's quantized forms are from the float model's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrows._hf.generation._finite import check_finite

_ROWS_AT_ONCE = 64


class Score(NamedTuple):
    perplexity: float
    # KL(float ‖ quantized), in nats a token.
    divergence: float
    # The share of positions where both find the same token likeliest.
    agreement: float


class Scorer:
    """Scores models one after another on the same windows of tokens. The first model is the reference.

    Its logits would take gigabytes, so what is kept is the input of its output head. Each later model gets the
    reference's logits by running that input through its own head or, if `heads_differ`, through the reference's.
    """

    def __init__(self, windows: Sequence[Tensor], *, heads_differ: bool = False) -> None:
        self._windows, self._heads_differ = windows, heads_differ
        self._head: nn.Module | None = None
        self._reference: dict[int, Tensor] = {}

    @torch.inference_mode()
    def score(self, model: Any, advance: Callable[[int], object]) -> Score:
        """Calls `advance` with the length of each finished window."""
        totals = torch.zeros(3, dtype=torch.float64)
        for index, window in enumerate(self._windows):
            logits = self._logits(model, index)[:, :-1]
            check_finite(model, logits[0])
            targets = window[1:].to(logits.device)
            for part, wanted in zip(logits.split(_ROWS_AT_ONCE, dim=1), targets.split(_ROWS_AT_ONCE), strict=True):
                totals += _sums(part[0], part[-1], wanted).cpu()
            advance(len(window))
        loss, divergence, agreement = totals / sum(len(window) - 1 for window in self._windows)
        return Score(loss.exp().item(), divergence.item(), agreement.item())

    def _logits(self, model: Any, index: int) -> Tensor:
        """`[2, T, V]`: the model's, then the reference's. `[1, T, V]` for the reference itself."""

        def add_reference(head: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            if index in self._reference:
                return torch.cat([output, (self._head or head).forward(self._reference[index].to(output.device))])
            self._reference[index], self._head = inputs[0].cpu(), head if self._heads_differ else None
            return output

        with model.get_output_embeddings().register_forward_hook(add_reference):
            logits: Tensor = model(input_ids=self._windows[index][None].to(model.device), use_cache=False).logits
        if index not in self._reference:
            raise ValueError(f"perplexity cannot score a {type(model).__name__}, which never calls its output head")
        return logits


def _sums(logits: Tensor, reference: Tensor, targets: Tensor) -> Tensor:
    """The loss, the divergence and the agreement, each summed over the rows of `[T, V]` logits."""
    ours, theirs = logits.float().log_softmax(-1), reference.float().log_softmax(-1)
    loss = -ours.gather(1, targets[:, None]).sum()
    chances = theirs.exp()
    divergence = torch.where(chances == 0, 0, chances * (theirs - ours)).sum()
    return torch.stack([loss, divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum()])
