"""Checks a prompt's images and audio embeddings, and gives them the form that vLLM takes."""

import io
from typing import Any

import PIL.Image
import PIL.ImageOps
import torch
from vllm.multimodal.image import convert_image_mode

from shared.prompts import Audio, Image
from shared.wire import Media

MAX_IMAGE_PIXELS = 36_000_000
MAX_PIXELS_PER_PROMPT = 150_000_000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


class MediaError(Exception):
    """The message says what the request's field has."""


def decode_media(media: Media, dtype: torch.dtype) -> dict[str, Any]:
    if media.audio:
        return {"audio": _embeddings(media.audio, dtype)}
    images = [open_image(image) for image in media.images]
    if sum(image.width * image.height for image in images) > MAX_PIXELS_PER_PROMPT:
        raise MediaError(f"images that pass {MAX_PIXELS_PER_PROMPT} pixels in all")
    return {"image": [_pixels(image) for image in images]}


def open_image(image: Image) -> PIL.Image.Image:
    """Reads only the header, so that the size is known before any memory is spent."""
    too_large = MediaError(f"an image that passes {MAX_IMAGE_PIXELS} pixels")
    try:
        opened = PIL.Image.open(io.BytesIO(image.data), formats=IMAGE_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except OSError:
        raise MediaError(f"an image that is none of {', '.join(IMAGE_FORMATS)}") from None
    if opened.width * opened.height > MAX_IMAGE_PIXELS:
        raise too_large
    return opened


def _pixels(image: PIL.Image.Image) -> Any:
    try:
        return convert_image_mode(PIL.ImageOps.exif_transpose(image), "RGB")
    except (OSError, SyntaxError) as error:
        raise MediaError(f"an image that is damaged: {error}") from error


def _embeddings(audio: Audio, dtype: torch.dtype) -> torch.Tensor:
    """A batch of one item. The model's own processor checks the width."""
    values = torch.frombuffer(bytearray(audio.data), dtype=torch.float32).to(dtype)
    if not values.isfinite().all():
        raise MediaError(f"a number that is not finite in {dtype}")
    return values.view(1, -1, audio.width)
