"""Reads an image as a viewer shows it."""

from pathlib import Path
from typing import Any


def read_image(path: Path) -> Any:
    """Upright and in 8-bit RGB, with white behind whatever is transparent."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ValueError("--image needs pillow and torchvision: pip install 'narrows[image]'") from None
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255.
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
