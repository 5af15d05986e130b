"""What calibration keeps of a layer's inputs."""

import torch
from torch import Tensor

# A few tokens, such as a window's first, can be thousands of times as large as the others. None counts for more than
# one with this many times the median norm.
_MAX_NORM = 4
# Damping keeps the fit from following what is particular to the text. Columns over tokens is added to this.
_DAMPING = 0.03


class Moments:
    """Sums over the tokens, in float32, for a layer with `columns` inputs."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.tokens = 0
        # XᵀX, which GPTQ calls the Hessian, and (X_float - X)ᵀX.
        self.hessian = torch.zeros(columns, columns, dtype=torch.float32, device=device)
        self.drift: Tensor | None = None
        # Each column's range, which includes zero.
        self.low, self.high = self.hessian.new_zeros(2, columns)
        # Its amax in every second batch alone. Smoothing that knew of all would fit the range to this text, and other
        # text would then be clipped.
        self.partial_amax = self.hessian.new_zeros(columns)
        self._batches = 0

    def add(self, x: Tensor, x_float: Tensor | None = None) -> None:
        """`x` is `[T, K]`. If earlier layers are quantized, `x_float` is what the float model has in its place."""
        if not len(x):
            return
        x = x.to(self.hessian)
        self.tokens += len(x)
        self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
        if self._batches % 2 == 0:
            self.partial_amax = torch.maximum(self.partial_amax, x.abs().amax(0))
        self._batches += 1
        norms = x.norm(dim=1, keepdim=True)
        limit = _MAX_NORM * norms.median()
        weighted = x * torch.where((norms > limit) & (limit > 0), limit / norms, 1).square()
        self.hessian.addmm_(x.T, weighted)
        if x_float is not None:
            self.drift = torch.zeros_like(self.hessian) if self.drift is None else self.drift
            self.drift.addmm_((x_float.to(x) - x).T, weighted)

    def are_finite(self) -> bool:
        return all(sums.isfinite().all() for sums in (self.hessian, self.drift) if sums is not None)

    def factorize(self) -> tuple[Tensor, Tensor]:
        """The columns by rising mean square, and the lower Cholesky factor of the damped Hessian in that order.

        The square of the factor's diagonal is the part of a column that those before it do not explain. Each column is
        damped in proportion to its own size, so the factorization holds in float32 however large the outliers are.
        """
        diagonal = self.hessian.diagonal()
        typical = torch.where(diagonal > 0, diagonal, torch.nan).nanmedian().nan_to_num(1.0)
        order = diagonal.argsort(stable=True)
        damped = self.hessian[order[:, None], order]
        damped.diagonal().add_(diagonal[order] + typical, alpha=_DAMPING + len(diagonal) / self.tokens)
        return order, torch.linalg.cholesky(damped)

    def divide(self, factors: Tensor) -> None:
        """Makes these the moments of `x / factors`."""
        self.low, self.high, self.partial_amax = self.low / factors, self.high / factors, self.partial_amax / factors
        for sums in (self.hessian, self.drift):
            if sums is not None:
                sums.div_(factors).div_(factors[:, None])
