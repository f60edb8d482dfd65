"""Pictures, and chats that show them."""

import base64
import io

import PIL.Image

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def png(colour, size=(64, 64), mode="RGB"):
    PIL.Image.new(mode, size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def showing(*urls, question="What color is this image?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]}
