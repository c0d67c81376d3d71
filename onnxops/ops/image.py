"""ImageDecoder, through Pillow."""

from __future__ import annotations

import io

import numpy as np

from ..errors import UnsupportedError
from ..registry import host_op
from .lib.common import check_choice

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")  # the spec's; some others run outside programs


@host_op("ImageDecoder", since=20)
def image_decoder(stream: np.ndarray, *, pixel_format: str = "RGB") -> np.ndarray:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("ImageDecoder needs Pillow: pip install 'onnxops[image]'") from None
    check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    mode = "L" if pixel_format == "Grayscale" else "RGB"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            deep = image.mode.startswith("I")  # Pillow would clip 16-bit grey, not scale it
            narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if deep else image
            pixels = np.atleast_3d(np.array(narrow.convert(mode)))
    except (OSError, ValueError, SyntaxError, EOFError):  # the spec asks for an empty result
        return np.empty((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
