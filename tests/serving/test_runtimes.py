"""A SavedModel where it will be loaded: in C++, in other Python environments, and in a server.

One test is optional, and is skipped in CI: the one with a real `tensorflow_model_server`, which
is in neither PyPI, Debian nor conda-forge. Two others cover its parts. The C++ test loads the
export with the server's own loader, and a stand-in server answers both sample clients.
"""

import base64
import contextlib
import http.server
import io
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from PIL import Image
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc

from examples import serving_client
from tests.helpers import FIXTURES, NAMES, ROOT, run_python, stripes

IMAGE = stripes(1, seed=4)[0][1]
LEGACY_PYTHON = ROOT / ".venv-legacy" / "bin" / "python"


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("g++") or os.uname().sysname != "Linux", reason="needs g++ on Linux"
)
def test_the_cpp_loader_replays_the_warm_up_file(exported, serve, tmp_path):
    library, program = tf.sysconfig.get_lib(), tmp_path / "load_saved_model"
    source = Path(__file__).with_name("load_saved_model.cc")
    links = [f"-L{library}", f"-Wl,-rpath,{library}", "-Wl,--no-as-needed"]
    links += ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    flags = ["-w", "-DNDEBUG", *tf.sysconfig.get_compile_flags()]
    subprocess.run(["g++", source, "-o", program, *flags, *links], check=True)

    records = tf.data.TFRecordDataset(str(exported / "assets.extra" / "tf_serving_warmup_requests"))
    logs = [prediction_log_pb2.PredictionLog.FromString(record.numpy()) for record in records]
    requests = {
        log.predict_log.request.model_spec.signature_name: log.predict_log.request for log in logs
    }
    assert set(requests) == {"serving_default", "serve_pixels", "serve_boxes"}
    for signature, request in requests.items():
        for name, tensor in request.inputs.items():
            (tmp_path / f"{signature}.{name}").write_bytes(tensor.SerializeToString())
    subprocess.run([program, exported, tmp_path, *requests], check=True)
    for signature, request in requests.items():
        inputs = {name: tf.make_ndarray(x) for name, x in request.inputs.items()}
        for key, value in serve(exported, signature, **inputs).items():
            written = (tmp_path / f"{signature}.{key}").read_bytes()
            found = tf.make_ndarray(TensorProto.FromString(written))
            assert found.tolist() == value.tolist() or np.allclose(found, value, atol=1e-4)


@pytest.mark.slow
def test_a_process_without_keras_and_comp_keras_runs_an_export(model, exported, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    code = """
import sys
sys.modules["keras"] = sys.modules["comp_keras"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
files = tf.io.read_file(sys.argv[2])[None]
print(model.signatures["serving_default"](image_bytes=files)["probabilities"].numpy().tolist())
"""
    found = json.loads(run_python(code, exported, tmp_path / "a.png"))
    assert_allclose(found, model(IMAGE[None]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not LEGACY_PYTHON.exists(), reason="needs TensorFlow 2.15: run `make legacy`")
def test_tensorflow_2_15_runs_both_kinds_of_model(model, exported, shared_export, serve, tmp_path):
    photo, boxes = tmp_path / "a.png", [[[0.0, 0.0, 20.0, 20.0], [9.0, 9.0, 32.0, 32.0]]]
    Image.fromarray(IMAGE).save(photo)
    code = f"""
import sys, tensorflow as tf
assert tf.__version__.startswith("2.15")
file = tf.io.read_file(sys.argv[1])
pixels = tf.cast(tf.io.decode_png(file), "float32")
models = [tf.saved_model.load(folder) for folder in sys.argv[2:]]
for model in models:
    for outputs in (
        model.signatures["serving_default"](image_bytes=file[None]),
        model.signatures["serve_pixels"](images=pixels[None]),
    ):
        print(outputs["probabilities"].numpy().tolist())
outputs = models[0].signatures["serve_boxes"](image_bytes=file[None], boxes=tf.constant({boxes}))
print(outputs["visible"].numpy().tolist())
"""
    folders = exported, shared_export("format_3/taught")
    printed = run_python(code, photo, *folders, python=LEGACY_PYTHON)
    *probabilities, visible = map(json.loads, printed.splitlines())
    taught = keras.saving.load_model(FIXTURES / "format_3" / "taught.keras")
    for found, original in zip(probabilities, (model, model, taught, taught), strict=True):
        assert_allclose(found, original(IMAGE[None]), atol=1e-4)
    expected = serve(exported, "serve_boxes", image_bytes=[photo.read_bytes()], boxes=boxes)
    assert_allclose(visible, expected["visible"], atol=0.01)


def test_both_clients_work_with_a_stand_in_server(model, exported, serve, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with stand_in_server(exported, serve) as addresses:
        assert_clients_send_upright_images(model, *addresses)


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"),
    reason="optional: runs only where tensorflow_model_server is on PATH",
)
def test_both_clients_work_with_a_real_server(model, exported, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with real_server(exported) as addresses:
        assert_clients_send_upright_images(model, *addresses)


def assert_clients_send_upright_images(model, rest_address, grpc_address):
    exif, sideways = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save(sideways, "PNG", exif=exif)
    file, expected = serving_client.upright_png(sideways), model.explain(IMAGE[None])
    for result in (
        serving_client.ask_rest(rest_address, "m", file),
        serving_client.ask_grpc(grpc_address, "m", file),
    ):
        assert result["class_name"] == NAMES[expected["class_id"][0]]
        assert_allclose(result["occlusion"], expected["occlusion"][0], atol=1e-3)


@contextlib.contextmanager
def real_server(exported):
    """Yields the REST and gRPC addresses of a `tensorflow_model_server` that it starts."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        rest, rpc = a.getsockname()[1], b.getsockname()[1]
    flags = [f"--rest_api_port={rest}", f"--port={rpc}", f"--model_base_path={exported.parent}"]
    with subprocess.Popen(["tensorflow_model_server", "--model_name=m", *flags]) as server:
        try:
            for _ in range(600):  # The REST port opens last, once the model is loaded.
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", rest)):
                    break
                time.sleep(0.1)
            yield f"127.0.0.1:{rest}", f"127.0.0.1:{rpc}"
        finally:
            server.kill()


@contextlib.contextmanager
def stand_in_server(exported, serve):
    """Speaks both protocols around the SavedModel, so that the clients run without the binary."""

    def predict(files):
        return serve(exported, "serving_default", image_bytes=files)

    class Rest(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/m:predict"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            (instance,) = json.loads(body)["instances"]
            outputs = predict([base64.b64decode(instance["b64"])])
            row = {key: value.tolist()[0] for key, value in outputs.items()}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": [row]}, default=bytes.decode).encode())

    class Rpc(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            outputs = predict(tf.make_ndarray(request.inputs["image_bytes"]))
            return predict_pb2.PredictResponse(
                outputs={k: tf.make_tensor_proto(v) for k, v in outputs.items()}
            )

    rpc = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Rpc(), rpc)
    port = rpc.add_insecure_port("127.0.0.1:0")
    rpc.start()
    with http.server.HTTPServer(("127.0.0.1", 0), Rest) as rest:
        threading.Thread(target=rest.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{rest.server_port}", f"127.0.0.1:{port}"
        finally:
            rest.shutdown()
            rpc.stop(0)
