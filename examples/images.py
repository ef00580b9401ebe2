"""Black-and-white images for the VAE: read from a path, or drawn here."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import Image, ImageOps

_PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".tif", ".tiff", ".webp"}
_MOST_PIXELS = 128 * 128


def load(path: Path) -> np.ndarray:
    """N x height x width, true where a pixel is above half of full brightness."""
    if path.is_dir() and len(arrays := list(path.glob("[!.]*.np[yz]"))) == 1:
        path = arrays[0]
    try:
        pixels = _read_folder(path) if path.is_dir() else _read_array(path)
    except (OSError, EOFError, BadZipFile) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if pixels.ndim == 2 and (side := round(pixels.shape[1] ** 0.5)) ** 2 == pixels.shape[1]:
        pixels = pixels.reshape(-1, side, side)
    if pixels.ndim == 4 and pixels.shape[-1] in (1, 3):
        pixels = pixels.mean(-1)
    if pixels.ndim != 3 or not pixels.size or pixels.dtype.kind not in "buif":
        raise ValueError(
            f"{path} must hold numbers shaped N x height x width; got {pixels.dtype} of shape "
            f"{pixels.shape}."
        )
    _require_small(path, pixels[0].size)
    if not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ValueError(
            f"{path} must hold pixels from 0 to 1, or to 255; they run from {pixels.min()} to "
            f"{pixels.max()}."
        )
    images = pixels > (255 if pixels.max() > 1 else 1) / 2
    if (images == images[0]).all():
        raise ValueError(f"The images of {path} are all alike once cut at half brightness.")
    return images


def strokes(count: int, side: int = 28) -> np.ndarray:
    """Each is one thick curve through three random points."""
    first, bend, last = np.random.default_rng(0).uniform(3, side - 3, (3, count, 2))
    images, cells = np.zeros((count, side, side), bool), np.arange(side)
    for s in np.linspace(0, 1, 40):
        rows, columns = ((1 - s) ** 2 * first + 2 * s * (1 - s) * bend + s**2 * last).T[..., None]
        images |= (cells - rows)[:, :, None] ** 2 + (cells - columns)[:, None] ** 2 < 4
    return images


def _read_array(path: Path) -> np.ndarray:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"{path} must be a .npy or .npz file, or a folder of pictures.")
    stored = np.load(path)
    if isinstance(stored, np.ndarray):
        return stored
    names = stored.files if len(stored.files) == 1 else ["images", "x_train"]
    if (name := next((name for name in names if name in stored), None)) is None:
        raise ValueError(f"{path} must hold one array, or one named images; it has {stored.files}.")
    return stored[name]


def _read_folder(folder: Path) -> np.ndarray:
    paths = [path for path in sorted(folder.rglob("[!.]*")) if path.suffix.lower() in _PICTURES]
    if not paths:
        raise ValueError(f"{folder} holds no pictures, such as PNG or JPEG files.")
    pictures: list[np.ndarray] = []
    for path in paths:
        with Image.open(path) as picture:
            _require_small(path, picture.width * picture.height)
            if picture.mode.startswith(("I", "F")):
                raise ValueError(f"{path} has more than 8 bits to a pixel. Save it with 8.")
            upright = ImageOps.exif_transpose(picture).convert("RGBA")
        paper = Image.new("RGBA", upright.size, "white")
        pictures.append(np.asarray(Image.alpha_composite(paper, upright).convert("L")))
        if pictures[-1].shape != pictures[0].shape:
            raise ValueError(f"{path} is not the same size as {paths[0]}.")
    return np.stack(pictures)


def _require_small(path: Path, num_pixels: int) -> None:
    if num_pixels > _MOST_PIXELS:
        raise ValueError(f"{path} has {num_pixels:,} pixels to an image; shrink it to 128 x 128.")
