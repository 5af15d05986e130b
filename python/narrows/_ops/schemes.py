"""The library's table of schemes. Code asks for a scheme's properties, and does not compare its name."""

from dataclasses import dataclass

from narrows._native import library


@dataclass(frozen=True)
class SchemeDescriptor:
    name: str
    # As `quantize` names them. No activation type means 16-bit floats.
    weight_type: str
    activation_type: str | None
    # The sides of the block of weights that share a scale, where 0 is the whole axis.
    block_rows: int
    block_columns: int
    # The sizes that a second level of scales may have, the largest first.
    group_sizes: tuple[int, ...]
    # Whether the activations' scale and zero point come with the weight.
    is_static: bool
    # Whether a weight may come without groups, and whether its groups may have zero points and a group index.
    has_optional_groups: bool
    allows_zero_points: bool

    @property
    def is_per_tensor(self) -> bool:
        return self.block_rows == 0

    @property
    def has_blocks(self) -> bool:
        return self.block_columns != 0

    @property
    def is_integer(self) -> bool:
        return self.weight_type.startswith("int")

    @property
    def is_fp8(self) -> bool:
        return self.weight_type == "fp8"

    @property
    def weight_bits(self) -> int:
        return 4 if self.weight_type.endswith("4") else 8

    @property
    def parts(self) -> tuple[str, ...]:
        """The tensors that `pack_weight` usually takes."""
        groups = ("group_scale",) if self.group_sizes else ()
        return "values", "scale", *groups, *(("input_scale", "input_zero_point") if self.is_static else ())


SCHEMES = {
    str(name): SchemeDescriptor(
        str(name), str(weights), activations and str(activations), rows, columns, tuple(group_sizes), *flags
    )
    for name, weights, activations, rows, columns, group_sizes, *flags in library.schemes()
}
# Those that need no calibration data.
DYNAMIC_SCHEMES = tuple(name for name, scheme in SCHEMES.items() if not scheme.is_static)
GROUP_SIZES = SCHEMES["w4a8_dynamic"].group_sizes
# The side of the squares that share a scale in fp8_block.
SCALE_BLOCK = SCHEMES["fp8_block"].block_columns


def bytes_per_element(scheme: str, group_size: int | None, zero_points: bool, *, is_general: bool = False) -> float:
    """Of a packed weight, without its rows' scales and its padding. `is_general` is for its larger form."""
    descriptor = SCHEMES[scheme]
    size = group_size if descriptor.has_optional_groups else min(descriptor.group_sizes, default=None)
    return float(library.bytes_per_element(scheme, size or 0, zero_points, is_general))


def canonical_scheme(scheme: str) -> str:
    """The canonical name of a scheme or alias. Raises ValueError for anything else."""
    return str(library.canonical_scheme(str(scheme)))


# Of the FP4 codes 0 to 7. Adding 8 negates.
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
