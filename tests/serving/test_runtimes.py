"""Exports in the runtimes that will load them: C++, an older TensorFlow, and the server."""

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
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc

import comp_keras as ck
from comp_keras.data.occluders import cut_out
from comp_keras.evaluation.plots import median_filter
from examples import serving_client
from tests.helpers import NAMES, ROOT, run_python, small_classifier, stripes

IMAGE = stripes(1, seed=4)[0][1]
LEGACY_PYTHON = ROOT / ".venv-legacy" / "bin" / "python"
needs_legacy = pytest.mark.skipif(
    not LEGACY_PYTHON.exists(), reason="needs TensorFlow 2.15 and its add-ons: run `make legacy`"
)


@pytest.mark.skipif(
    not shutil.which("g++") or os.uname().sysname != "Linux", reason="needs g++ on Linux"
)
def test_the_cpp_loader_replays_the_warm_up_file(exported, tmp_path):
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
    model = tf.saved_model.load(str(exported))
    assert (
        set(requests) == set(model.signatures) == {"serving_default", "serve_pixels", "serve_boxes"}
    )
    for signature, request in requests.items():
        for name, tensor in request.inputs.items():
            (tmp_path / name).write_bytes(tensor.SerializeToString())
        subprocess.run([program, exported, signature, tmp_path], check=True)
        inputs = {name: tf.constant(tf.make_ndarray(x)) for name, x in request.inputs.items()}
        for key, value in model.signatures[signature](**inputs).items():
            found = tf.make_ndarray(TensorProto.FromString((tmp_path / key).read_bytes()))
            assert found.tolist() == value.numpy().tolist() or np.allclose(found, value, atol=1e-4)


@needs_legacy
def test_tensorflow_2_15_runs_both_kinds_of_export(adapted, exported, tmp_path):
    taught = ck.teach_compositionality(small_classifier(), preprocess="vgg16")
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    code = """
import sys, tensorflow as tf
assert tf.__version__.startswith("2.15")
file = tf.io.read_file(sys.argv[1])
for model in map(tf.saved_model.load, sys.argv[2:]):
    pixels = tf.cast(tf.io.decode_png(file), "float32")
    for outputs in (
        model.signatures["serving_default"](image_bytes=file[None]),
        model.signatures["serve_pixels"](images=pixels[None]),
    ):
        print(outputs["probabilities"].numpy().tolist())
serve = tf.saved_model.load(sys.argv[2]).signatures["serve_boxes"]
outputs = serve(image_bytes=file[None], boxes=tf.constant([[[0.0, 0, 20, 20], [9, 9, 32, 32]]]))
print(outputs["visible"].numpy().tolist())
"""
    folders = exported, ck.export(taught, tmp_path / "taught")
    printed = run_python(code, tmp_path / "a.png", *folders, python=LEGACY_PYTHON)
    *lines, masks = printed.splitlines()
    with pytest.warns(UserWarning, match="adapted on crops"):
        scene = ck.explain_photo(adapted, IMAGE, [[0, 0, 20, 20], [9, 9, 32, 32]])
    assert_allclose(json.loads(masks)[0], scene["visible"], atol=0.01)
    for line, model in zip(lines, (adapted, adapted, taught, taught), strict=True):
        assert_allclose(json.loads(line), model(IMAGE[None]), atol=1e-4)


@needs_legacy
def test_median_filter_and_cut_out_match_tensorflow_addons(tmp_path):
    scores = np.random.default_rng(0).normal(size=(7, 9)).astype("float32")
    centres = [(0, 0), (5, 20), (31, 12), (16, 16)]
    np.savez(tmp_path / "in.npz", scores=scores, image=IMAGE, centres=np.int32(centres))
    code = """
import sys, numpy as np, tensorflow_addons as tfa
given = np.load(sys.argv[1])
erased = tfa.image.cutout(np.stack([given["image"]] * 4), (10, 10), given["centres"])
np.savez(sys.argv[2], median=tfa.image.median_filter2d(given["scores"]), erased=erased)
"""
    run_python(code, tmp_path / "in.npz", tmp_path / "out.npz", python=LEGACY_PYTHON)
    expected = np.load(tmp_path / "out.npz")
    assert_array_equal(median_filter(scores), expected["median"])
    assert_array_equal([cut_out(IMAGE, centre, 10) for centre in centres], expected["erased"])


@contextlib.contextmanager
def real_server(exported):
    if not shutil.which("tensorflow_model_server"):
        pytest.skip("needs tensorflow_model_server on PATH")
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
def stand_in_server(exported):
    """Speaks both protocols around the SavedModel, so that the clients run without the binary."""
    model = tf.saved_model.load(str(exported))

    def predict(files):
        return model.signatures["serving_default"](image_bytes=tf.constant(files))

    class Rest(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/m:predict"
            (instance,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))[
                "instances"
            ]
            outputs = predict([base64.b64decode(instance["b64"])])
            row = {key: value.numpy().tolist()[0] for key, value in outputs.items()}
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


@pytest.mark.parametrize("server", [real_server, stand_in_server])
def test_both_clients_send_upright_images(adapted, exported, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exif, sideways = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save(sideways, "PNG", exif=exif)
    file, expected = serving_client.upright_png(sideways), adapted.explain(IMAGE[None])
    with server(exported) as addresses:
        for ask, address in zip(
            (serving_client.ask_rest, serving_client.ask_grpc), addresses, strict=True
        ):
            result = ask(address, "m", file)
            assert result["class_name"] == NAMES[1]
            assert_allclose(result["occlusion"], expected["occlusion"][0], atol=1e-3)
