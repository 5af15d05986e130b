"""What the tests of the operators on residual streams share."""

import torch
from hypothesis import strategies as st

from support.tensors import FLOAT_TYPES, LAYOUTS

# Four streams have kernels of their own on a GPU.
SHAPES = st.tuples(
    st.integers(0, 40), st.just(4) | st.integers(1, 8), st.integers(1, 70).map(lambda vectors: 8 * vectors)
)
DTYPES = st.sampled_from(FLOAT_TYPES)
LAYOUT_LISTS = st.lists(st.sampled_from(LAYOUTS), min_size=5, max_size=5)


def assert_rounded(got, want, dtype, fraction=1e-5):
    """`got` is the float64 `want` rounded to `dtype`, give or take `fraction` of the largest magnitude in its row."""
    assert (got.dtype, got.shape) == (dtype, want.shape)
    allowed = want.abs() * torch.finfo(dtype).eps / 2 + fraction * want.abs().amax(-1, keepdim=True)
    wrong = ~((got - want).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {tuple(got.shape)} are off, first at {wrong.nonzero()[0].tolist()}"
