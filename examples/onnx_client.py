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
_, height, width, _ = session.get_inputs()[0].shape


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
        planes.append(plane.resize((width, height), Image.BILINEAR, inside))
    return np.dstack(planes)


image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
crops = [crop(json.loads(f"[{box}]"), margin) for box in boxes] or [crop((0, 0, *image.size), 0)]
for pixels in crops:
    results = zip(session.get_outputs(), session.run(None, {"images": pixels[None]}), strict=True)
    outputs = {output.name: rows[0] for output, rows in results}
    best = outputs.pop("class_id")
    answer = {"class_name": names[best], "probability": float(outputs["probabilities"][best])}
    print(json.dumps(answer | {key: float(x) for key, x in outputs.items() if x.ndim == 0}))
