"""Classify an image with an export to ONNX.

    python onnx_client.py model.onnx photo.jpg

This needs only onnxruntime and Pillow.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, photo = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
_, height, width, _ = session.get_inputs()[0].shape

# Each channel is resized as floats, as in comp_keras. Pillow would round an RGB image to integers.
channels = ImageOps.exif_transpose(Image.open(photo)).convert("RGB").split()
pixels = np.dstack([c.convert("F").resize((width, height), Image.BILINEAR) for c in channels])
results = zip(session.get_outputs(), session.run(None, {"images": pixels[None]}), strict=True)
outputs = {output.name: rows[0] for output, rows in results}

best = outputs.pop("class_id")
answer = {"class_name": names[best], "probability": float(outputs["probabilities"][best])}
print(json.dumps(answer | {key: float(x) for key, x in outputs.items() if x.ndim == 0}))
