"""Send an image to TF Serving, over REST or gRPC.

    python serving_client.py rest localhost:8501 vehicles photo.jpg
    python serving_client.py grpc localhost:8500 vehicles photo.jpg

REST needs Pillow, and gRPC also `tensorflow-serving-api`. Neither needs comp_keras.
"""

import argparse
import base64
import io
import json
import urllib.request
from typing import Any

from PIL import Image, ImageOps


def upright_png(path: str) -> bytes:
    """Return an image file as an upright PNG, which every version of the server can decode."""
    file = io.BytesIO()
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16- and 32-bit grey to 255.
        is_float, image = image.mode == "F", image.convert("F")
        whites = (1, 255, 4095, 65535) if is_float else (255, 4095, 65535)
        white = next(w for w in whites if image.getextrema()[1] <= w * (1.01 if is_float else 1))
        scale, offset = (255 / white, 0.5) if is_float else (256 / (white + 1), 0)
        image = image.point(lambda value: value * scale + offset).convert("L")
    # The server needs the transparency, since that may be all that holds the picture.
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(
        file, "PNG", compress_level=1
    )
    return file.getvalue()


def ask_rest(address: str, model: str, file: bytes) -> dict[str, Any]:
    body = json.dumps({"instances": [{"b64": base64.b64encode(file).decode()}]}).encode()
    url = f"http://{address}/v1/models/{model}:predict"
    with urllib.request.urlopen(url, body, timeout=60) as response:
        return json.load(response)["predictions"][0]


def ask_grpc(address: str, model: str, file: bytes) -> dict[str, Any]:
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    request = predict_pb2.PredictRequest()
    request.model_spec.name = model
    request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([file]))
    with grpc.insecure_channel(address) as channel:
        response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 60)
    outputs = {
        name: tf.make_ndarray(tensor).tolist()[0] for name, tensor in response.outputs.items()
    }
    return {**outputs, "class_name": outputs["class_name"].decode()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Send an image to TF Serving.")
    parser.add_argument("protocol", choices=("rest", "grpc"))
    for name in ("address", "model", "image"):
        parser.add_argument(name)
    args = parser.parse_args()
    ask = ask_rest if args.protocol == "rest" else ask_grpc
    result = ask(args.address, args.model, upright_png(args.image))
    print(result["class_name"], f"{max(result['probabilities']):.1%}")
