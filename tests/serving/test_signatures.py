"""Each signature of a SavedModel answers as the model does in Python.

Seeding before each test makes TensorFlow optimise every graph anew, which takes seconds. So the
checks of one signature share a test.
"""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.compnet.amodal.detections import read_detections
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.models.image_runner import ImageRunner
from tests.helpers import FIXTURES, NAMES, disc_photo, small_cnn, small_net, stripes
from tests.image_writers import DECODES_WEBP

IMAGES, LABELS = stripes(2, seed=3)
BOXES = np.float32([[-5, 10, 50, 50], [32, 14, 72, 54], [90, 30, 126, 66]])
PHOTO = disc_photo(BOXES.clip(0), [0, 2, 1], np.random.default_rng(0))[0]


def encoded(image, format="PNG", mode="RGB"):
    file = io.BytesIO()
    Image.fromarray(image).convert(mode).save(file, format)
    return file.getvalue()


def test_pixels_and_files_get_the_answers_of_explain(model, exported, serve):
    expected = model.explain(IMAGES)
    for outputs in (
        serve(exported, images=IMAGES.astype("float32")),
        serve(exported, "serving_default", image_bytes=list(map(encoded, IMAGES))),
    ):
        figures = ("probabilities", "occlusion", "hidden_share", "familiarity")
        assert set(outputs) == {"class_id", "class_name", *figures}
        assert [name.decode() for name in outputs["class_name"]] == [NAMES[i] for i in LABELS]
        assert_array_equal(outputs["class_id"], LABELS)
        for key in figures:
            assert outputs[key].dtype == "float32"
            assert_allclose(outputs[key], expected[key], atol=1e-4)


@pytest.mark.slow
def test_a_transformer_with_a_thin_filter_gives_its_recorded_answers(shared_export, serve):
    fixture = "format_3/thin_filter"
    expected = dict(np.load(FIXTURES / f"{fixture}.npz"))
    outputs = serve(shared_export(fixture), images=expected.pop("images").astype("float32"))
    for key, values in expected.items():
        assert_allclose(outputs[key], values, atol=1e-3, err_msg=key)


def test_files_of_any_size_and_format_share_a_request(model, exported, serve):
    kinds = [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK")]
    kinds += [("PNG", "RGBA"), ("PNG", "P"), ("PNG", "LA")]
    kinds += [("GIF", "P"), ("BMP", "RGB"), ("BMP", "L")]
    kinds += [("WEBP", "RGB"), ("WEBP", "RGBA")] * DECODES_WEBP
    files = [
        encoded(stripes(1, (30 + 9 * i, 90 - 5 * i))[0][i % 3], *kind)
        for i, kind in enumerate(kinds)
    ]
    served = serve(exported, "serving_default", image_bytes=files)
    local = ImageRunner(model).classify([ck.data.read_image(io.BytesIO(f)) for f in files])
    for row, kind in enumerate(kinds):
        tolerance = 0.2 if kind[1] == "CMYK" else 1e-3  # The two decoders round CMYK differently.
        assert_allclose(
            served["occlusion"][row], local["occlusion"][row], atol=tolerance, err_msg=str(kind)
        )

    # A file that is declined gets a blank row, and does not affect the others.
    served = serve(exported, "serving_default", image_bytes=[b"no image", encoded(IMAGES[1])])
    assert served.pop("class_id").tolist() == [-1, 1]
    assert served.pop("class_name").tolist() == [b"", NAMES[1].encode()]
    assert not any(values[0].any() for values in served.values())


@pytest.mark.slow
@pytest.mark.usefixtures("without_serve_boxes")
def test_a_reference_model_with_two_heads_serves_any_aspect_ratio(serve, tmp_path):
    model = small_net("reference", small_cnn((None, None)), layers=["conv2", "pool2"])
    model.adapt(IMAGES, LABELS, verbose=0)
    images = [stripes(1, size)[0][row] for row, size in enumerate([(40, 80), (64, 32)])]
    files = list(map(encoded, images))
    served = serve(ck.export(model, tmp_path), "serving_default", image_bytes=files)
    assert served["occlusion"].shape == (2, 8, 8)
    expected = ImageRunner(model).classify(images)["probabilities"]
    assert_allclose(served["probabilities"], expected, atol=1e-5)


def test_each_photo_of_a_batch_gets_the_answers_of_explain_photo(model, exported, serve):
    assert model.sublayers.probes.fitted
    files = [encoded(PHOTO), encoded(PHOTO[:60, :80]), encoded(PHOTO)]
    boxes = [
        [*BOXES, [9, 9, 1, 1]],
        [BOXES[0], [0, 0, np.nan, 9], BOXES[1], [0, 0, 0, 0]],
        np.zeros((4, 4)),
    ]
    served = serve(exported, "serve_boxes", image_bytes=files, boxes=np.float32(boxes))
    for photo, rows, explanation in (
        (0, [0, 1, 2], ck.explain_photo(model, PHOTO, BOXES)),
        (1, [0, 2], ck.explain_photo(model, PHOTO[:60, :80], BOXES[:2])),
    ):
        assert not explanation.pop("ignored").any()  # The signature takes no scores.
        for key, expected in explanation.items():
            found = served[key][photo, rows]
            assert_allclose(found[:, rows] if key == "in_front" else found, expected, atol=1e-3)
    assert served["class_id"][1:].tolist() == [[0, -1, 2, -1], [-1] * 4]
    assert [name.decode() for name in served["class_name"][1]] == [NAMES[0], "", NAMES[2], ""]
    for values in served.values():  # The REST interface cannot send float16, NaN or ragged rows.
        assert values.shape[:2] == (3, 4) and values.dtype != "float16"
        assert values.dtype == object or np.isfinite(values).all()

    no_boxes = np.zeros((1, 0, 4), "float32")
    served = serve(exported, "serve_boxes", image_bytes=files[:1], boxes=no_boxes)
    assert served["in_front"].shape == (1, 0, 0)


@pytest.mark.slow
def test_boxes_are_served_by_a_model_that_was_adapted_on_crops(shared_export, serve):
    model = keras.saving.load_model(FIXTURES / "format_3" / "thin_filter.keras")
    inside = read_detections(BOXES, PHOTO.shape[:2]).boxes
    explanation = PhotoRunner(ImageRunner(model)).run(tf.constant(PHOTO), tf.constant(inside))
    folder = shared_export("format_3/thin_filter")
    served = serve(folder, "serve_boxes", image_bytes=[encoded(PHOTO)], boxes=BOXES[None])
    for key, expected in explanation.items():
        assert_allclose(served[key][0], expected, atol=0.01, err_msg=key)
