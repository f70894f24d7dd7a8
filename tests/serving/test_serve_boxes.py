import io

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.serving.decoding import decode_image
from tests.helpers import NAMES, disc_photo

BOXES = np.float32([[-5, 10, 50, 50], [32, 14, 72, 54], [90, 30, 126, 66]])
traced_decode = tf.function(decode_image, input_signature=[tf.TensorSpec((), tf.string)])


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(image).save(file, form, **options)
    return file.getvalue()


def test_each_photo_of_a_batch_gets_the_answers_of_explain_photo(box_model, tmp_path):
    serve = tf.saved_model.load(str(ck.export(box_model, tmp_path))).signatures["serve_boxes"]
    image, _ = disc_photo(BOXES.clip(0), [0, 2, 1], np.random.default_rng(0))
    padded = np.float32([BOXES[0], [0, 0, np.nan, 9], BOXES[1], [0, 0, 0, 0]])
    files = [encoded(image), encoded(image[:60, :80]), encoded(image)]
    boxes = np.stack([np.vstack([BOXES, [[9, 9, 1, 1]]]), padded, np.zeros((4, 4))])
    served = serve(image_bytes=tf.constant(files), boxes=tf.constant(boxes, "float32"))
    for photo, rows, scene in (
        (0, [0, 1, 2], ck.explain_photo(box_model, image, BOXES)),
        (1, [0, 2], ck.explain_photo(box_model, image[:60, :80], BOXES[:2])),
    ):
        for key, expected in scene.items():
            found = served[key].numpy()[photo, rows]
            assert_allclose(found[:, rows] if key == "in_front" else found, expected, atol=1e-3)
    assert served["class_id"][1:].numpy().tolist() == [[0, -1, 2, -1], [-1] * 4]
    assert [name.decode() for name in served["class_name"][1].numpy()] == [
        NAMES[0],
        "",
        NAMES[2],
        "",
    ]
    for values in served.values():  # As REST needs them.
        assert values.shape[:2] == (3, 4) and values.dtype != tf.float16
        assert values.dtype == tf.string or np.isfinite(values).all()
    nothing = serve(image_bytes=tf.constant(files[:1]), boxes=tf.zeros((1, 0, 4)))
    assert nothing["in_front"].shape == (1, 0, 0)


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("orientation", range(10))
def test_the_graph_turns_a_jpeg_as_read_image_does(orientation, endian, tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
    pixels = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype="uint8")
    path.write_bytes(encoded(pixels, "JPEG", exif=exif))
    assert_array_equal(traced_decode(path.read_bytes())[0], ck.data.read_image(path))
