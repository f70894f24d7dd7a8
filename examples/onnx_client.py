"""Classify an image, or some boxes in it, with an export to ONNX.

    python onnx_client.py model.onnx photo.jpg [LEFT,TOP,RIGHT,BOTTOM ...]

This needs only onnxruntime and Pillow.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, photo, *boxes = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map
names, margin = json.loads(metadata["class_names"]), json.loads(metadata.get("margin", "0"))
resizing = json.loads(metadata.get("resizing", '"antialiased"'))
_, height, width, _ = session.get_inputs()[0].shape


def read(path):
    """Read a file as comp_keras does: upright, with 8 bits, and without transparency."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16- and 32-bit grey to 255.
        grey, is_float = np.asarray(image), image.mode == "F"
        whites = (1, 255, 4095, 65535) if is_float else (255, 4095, 65535)
        white = next(w for w in whites if grey.max() <= w * (1.01 if is_float else 1))
        grey = np.round(grey * (255 / white)) if is_float else grey // ((white + 1) // 256)
        image = Image.fromarray(grey.clip(0, 255).astype("uint8"))
    rgb, alpha = np.split(np.asarray(image.convert("RGBA"), "float32"), [3], axis=-1)
    if 0 < (opaque := alpha[..., 0] >= 128).mean() < 1:
        ground = rgb[~opaque].mean(axis=0)
        if np.mean(np.abs(rgb[opaque] - ground).max(axis=1) < 32) > 0.5:  # Ink on a clear ground.
            rgb = alpha / 255 * rgb + (1 - alpha / 255) * (255 if ground.mean() < 128 else 0)
    return Image.fromarray(rgb.round().astype("uint8"))


def resize(plane, region):
    """Resize a region of one channel as the model's training images were resized."""
    if resizing == "antialiased":
        return plane.resize((width, height), Image.BILINEAR, region)
    method = Image.NEAREST if resizing == "nearest" else Image.BILINEAR
    # The small shift makes a point that lies between two pixels take the second, as in TensorFlow.
    return plane.transform((width, height), Image.EXTENT, [x + 1e-6 for x in region], method)


def crop(box, margin):
    """Cut out a box and its margin as comp_keras does. The mean colour fills what lies outside."""
    corners = np.clip(np.reshape(box, (2, 2)), 0, image.size)
    region = corners + margin * np.ptp(corners, axis=0) * [[-1], [1]]
    outer = np.array([np.floor(region[0]), np.ceil(region[1])], int)
    mean = np.mean(image.crop(outer.clip(0, image.size).ravel().tolist()), axis=(0, 1))
    # Each channel is resized as floats. Pillow would round an RGB image to integers.
    inside, planes = (region - outer[0]).ravel().tolist(), []
    for channel, fill in zip(image.split(), mean, strict=True):
        plane = Image.new("F", np.ptp(outer, axis=0).tolist(), float(fill))
        plane.paste(channel.convert("F"), (-outer[0]).tolist())
        planes.append(resize(plane, inside))
    return np.dstack(planes)


image = read(photo)
crops = [crop(json.loads(f"[{box}]"), margin) for box in boxes] or [crop((0, 0, *image.size), 0)]
for pixels in crops:
    results = zip(session.get_outputs(), session.run(None, {"images": pixels[None]}), strict=True)
    outputs = {output.name: rows[0] for output, rows in results}
    best = outputs.pop("class_id")
    answer = {"class_name": names[best], "probability": float(outputs["probabilities"][best])}
    print(json.dumps(answer | {key: float(x) for key, x in outputs.items() if x.ndim == 0}))
