"""The JSON keys and serving signatures that the manual promises. Others may be added."""

import json

import pytest
import tensorflow as tf

from comp_keras_main import main
from tests.helpers import FIXTURES, write_disc_photos, write_folder

NET, MULTI_LABEL = (
    FIXTURES / "format_5" / "boxes.keras",
    FIXTURES / "format_3" / "multi_label.keras",
)
PREDICTION = {"file", "class_name", "probability"}
CALIBRATED = {"hidden_share", "familiarity"}


@pytest.fixture
def keys_of(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return set(json.JSONDecoder().raw_decode(capsys.readouterr().out)[0])

    return run


def test_json_keys_for_images(keys_of, tmp_path):
    folder, options = write_folder(tmp_path / "a", 1), ["--top", 2, "--unknown-below", 0.1]
    assert keys_of("predict", NET, folder, *options) >= PREDICTION | CALIBRATED | {"top", "unknown"}
    assert keys_of("predict", MULTI_LABEL, folder) >= PREDICTION | {"classes"}
    assert keys_of("evaluate", NET, folder) >= {"images", "accuracy", "classes"}


@pytest.mark.slow
def test_json_keys_for_boxes(keys_of, tmp_path):
    labels, coco = write_disc_photos(tmp_path / "a", 2), tmp_path / "found.json"
    found = keys_of("predict", NET, labels.parent, "--boxes", labels, "--coco", coco)
    assert found >= PREDICTION | CALIBRATED | {"object", "box", "label", "behind"}
    written = set(json.loads(coco.read_text())["annotations"][0])
    assert written >= CALIBRATED | {"image_id", "category_id", "segmentation", "score", "behind"}
    measures = {"images", "mean_average_precision", "top_k_accuracy", "average_precision"}
    assert keys_of("evaluate", MULTI_LABEL, labels) >= measures


def test_serving_signatures(shared_export):
    served = tf.saved_model.load(str(shared_export("format_5/boxes")))
    found = {
        name: [
            {key: (x.dtype.name, len(x.shape)) for key, x in specs.items()}
            for specs in (signature.structured_input_signature[1], signature.structured_outputs)
        ]
        for name, signature in served.signatures.items()
    }
    each = {"class_id": ("int32", 1), "class_name": ("string", 1), "probabilities": ("float32", 2)}
    each |= dict.fromkeys(CALIBRATED, ("float32", 1))
    of_images = each | {"occlusion": ("float32", 3)}
    of_boxes = {key: (dtype, rank + 1) for key, (dtype, rank) in each.items()}
    of_boxes |= {"visible": ("float32", 4), "shape": ("float32", 4), "in_front": ("float32", 3)}
    files = {"image_bytes": ("string", 1)}
    assert found["serving_default"] == [files, of_images]
    assert found["serve_pixels"] == [{"images": ("float32", 4)}, of_images]
    assert found["serve_boxes"] == [files | {"boxes": ("float32", 3)}, of_boxes]
