"""The scheme that a calibration is for."""

from dataclasses import replace

from narrows._hf.calibration._grids import GRIDS
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES, canonical_scheme

CALIBRATED_SCHEMES = tuple(name for name, scheme in SCHEMES.items() if scheme.weight_type in GRIDS)


class Settings:
    """A bad scheme or group size raises ValueError here, before any work is done."""

    def __init__(self, scheme: str, group_size: int | None, *, zero_points: bool = False) -> None:
        self.scheme = canonical_scheme(scheme)
        if self.scheme not in CALIBRATED_SCHEMES:
            raise ValueError(f"{self.scheme} takes no calibration, which is for {', '.join(CALIBRATED_SCHEMES)}")
        own = SCHEMES[self.scheme]
        self.is_static = own.is_static
        dynamic = next(name for name, other in SCHEMES.items() if other == replace(own, name=name, is_static=False))
        # The scheme with the same weights and dynamic inputs. It also serves the layers that get no data.
        self.dynamic = QuantConfig(dynamic, group_size, zero_points=zero_points)
