"""Classify an image with an export to LiteRT.

    python litert_client.py model.tflite photo.jpg

This needs only ai-edge-litert and Pillow.
"""

import json
import sys
import zipfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

model, photo = sys.argv[1:]
run = Interpreter(model).get_signature_runner()
names = json.loads(zipfile.ZipFile(model).read("class_names.json"))
_, height, width, _ = run.get_input_details()["images"]["shape"]

# Each channel is resized as floats, as in comp_keras. Pillow would round an RGB image to integers.
channels = ImageOps.exif_transpose(Image.open(photo)).convert("RGB").split()
pixels = np.dstack([c.convert("F").resize((width, height), Image.BILINEAR) for c in channels])
outputs = {key: rows[0] for key, rows in run(images=pixels[None]).items()}

best = outputs.pop("class_id")
answer = {"class_name": names[best], "probability": float(outputs["probabilities"][best])}
print(json.dumps(answer | {key: float(x) for key, x in outputs.items() if x.ndim == 0}))
