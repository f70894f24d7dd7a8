"""Data in every form passes the same checks, before it can change a weight."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.core.pixels import RAW_PIXELS, check_scale
from tests.helpers import (
    NAMES,
    Batches,
    blobs,
    stripes,
    tiny_classifier,
    tiny_cnn,
    tiny_net,
    with_masks,
    write_folder,
)

IMAGES, LABELS = stripes(4, (16, 16))
IMAGES = IMAGES.astype("float32")
# Each form turns arrays into the arguments `x` and `y`.
FORMS = {
    "arrays": lambda x, y: (x, y),
    "tensors": lambda x, y: keras.tree.map_structure(tf.constant, (x, y)),
    "tf.data": lambda x, y: (tf.data.Dataset.from_tensor_slices((x, y)).batch(6),),
    "PyDataset": lambda x, y: (Batches(x, y),),
    "generator": lambda x, y: (iter(Batches(x, y)),),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture(scope="module")
def net():
    model = tiny_net()
    model.adapt(IMAGES, LABELS, verbose=0)
    return model


@pytest.fixture(scope="module")
def taught():
    return ck.teach_compositionality(tiny_classifier(), preprocess="raw")


def with_nan(images, row):
    images = images.copy()
    images[row, 3, 3, 0] = np.nan
    return images


@each_form
@pytest.mark.parametrize(
    ("images", "message"), [(IMAGES / 255, "Do not divide"), (with_nan(IMAGES, 1), "NaN")]
)
def test_bad_pixels_are_refused_everywhere(net, taught, form, images, message):
    before = net.get_weights(), taught.get_weights()
    for act in (
        lambda: net.adapt(*form(images, LABELS), verbose=0),
        lambda: net.fit(*form(images, LABELS), verbose=0),
        lambda: net.fit(IMAGES, LABELS, validation_data=validation(form, images), verbose=0),
        lambda: net.evaluate(*form(images, LABELS), verbose=0),
        lambda: net.predict(form(images, LABELS)[0], verbose=0),
        lambda: net.explain(form(images, LABELS)[0]),
        lambda: taught.fit(*form(with_masks(images), LABELS), verbose=0),
    ):
        with pytest.raises(ValueError, match=message):
            act()
    keras.tree.map_structure(assert_array_equal, before, (net.get_weights(), taught.get_weights()))


def validation(form, images):
    data = form(images, LABELS)
    return data if len(data) == 2 else data[0]


@pytest.mark.parametrize("seed", range(5))
def test_scales_are_told_from_dark_photos_and_overshoots(seed):
    rng = np.random.default_rng(seed)
    photos = blobs(rng.integers(1, 6), 24, seed)[0].astype("float32")
    photos = 255 * (photos - photos.min()) / np.ptp(photos)
    for fine in (
        photos / rng.uniform(5, 60),
        photos[:1] // 255,
        0 * photos,
        1.3 * photos - 30,
        photos + rng.normal(0, 20, photos.shape),
    ):
        check_scale(fine, RAW_PIXELS, "images")
    for wrong, message in (
        (photos / 255 * rng.uniform(0.3, 1.2), "Do not divide"),
        (photos / 127.5 - 1, "twice"),
        ((photos - 115) / 58, "twice"),
        (keras.applications.vgg16.preprocess_input(photos.copy()), "twice"),
        (photos * 16, "8 bits"),
        (photos + np.inf, "infinity"),
    ):
        with pytest.raises(ValueError, match=message):
            check_scale(wrong, RAW_PIXELS, "images")


@pytest.mark.parametrize("form", ["tf.data", "PyDataset"])
def test_nan_late_in_a_stream_reaches_no_weight(taught, form):
    images, labels = np.tile(IMAGES, (5, 1, 1, 1)), np.tile(LABELS, 5)
    with pytest.raises(ValueError, match="NaN"):
        taught.fit(*FORMS[form](with_masks(with_nan(images, -1)), labels), verbose=0)
    assert all(np.isfinite(weight).all() for weight in taught.get_weights())


@each_form
def test_masks_that_cannot_teach_are_refused(taught, form):
    masks = with_masks(IMAGES)["masks"]
    for changes, message in (
        ({"masks": 0 * masks}, "mark nothing"),
        ({"masks": 0 * masks + 255}, "the whole image"),
        ({"masks": 0.98 * masks}, "fractions"),
        ({"masks": 2 - masks}, "trimap"),
        ({"masks": masks, "object_labels": 0 * LABELS[:, None] - 1}, "mark nothing"),
    ):
        with pytest.raises(ValueError, match=message):
            taught.fit(*form({"images": IMAGES, **changes}, LABELS), verbose=0)


def test_a_stream_may_start_with_dark_images_without_objects(taught):
    x = with_masks(np.tile(IMAGES, (5, 1, 1, 1)))
    x["images"][:48] /= 300
    x["masks"][:48] = 0
    history = taught.fit(Batches(x, np.tile(LABELS, 5)), verbose=0).history
    assert history["compositional_loss"][0] > 0


def test_checking_uses_up_no_batch(net):
    expected, generator = net.predict(IMAGES, verbose=0), iter(Batches(IMAGES))
    spec = (tf.TensorSpec((None, 16, 16, 3)),)
    once = tf.data.Dataset.from_generator(lambda: generator, output_signature=spec)
    for stream in (once, iter(Batches(IMAGES))):
        assert_allclose(net.predict(stream, verbose=0), expected, atol=1e-5)


def test_a_model_without_preprocess_keeps_to_the_scale_that_it_learned(tmp_path):
    model = tiny_net(preprocess=None)
    with pytest.raises(ValueError, match="validation images range"):
        model.fit(IMAGES / 255, LABELS, validation_data=(IMAGES, LABELS), verbose=0)
    model.adapt(IMAGES / 255, LABELS, verbose=0)
    model.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="was trained on images from 0"):
        model.predict(IMAGES)
    with pytest.raises(ValueError, match="was trained on images from 0"):
        model.predict(IMAGES / 127.5 - 1)
    for preprocess in ("raw", "mobilenet", "vgg16"):
        with pytest.raises(ValueError, match="but that `preprocess` gives"):
            ck.export(model, tmp_path, preprocess=preprocess)
    data, unit = (IMAGES, LABELS), layers.Rescaling(1 / 255)
    report = ck.evaluation.evaluate_occlusion(model, data, preprocess=unit, diffuse=False)
    assert report.accuracy["L0"] == 1
    with pytest.raises(ValueError, match="does not say what it takes"):
        model.evaluate(ck.data.ImageFolder(write_folder(tmp_path / "images", 1)))


@pytest.mark.parametrize(
    "scaling",
    [
        lambda: layers.Rescaling(1 / 255),
        lambda: layers.Normalization(mean=120, variance=3600),
        lambda: layers.Lambda(keras.applications.vgg16.preprocess_input),
    ],
)
def test_a_model_that_scales_its_pixels_gets_them_only_once(scaling, tmp_path):
    base = tiny_classifier(layers.RandomFlip(), scaling())
    for act in (
        lambda: ck.compositional_net(base, preprocess="resnet50"),
        lambda: ck.teach_compositionality(base, preprocess=layers.Rescaling(1 / 255)),
        lambda: ck.export(base, tmp_path, preprocess="xception"),
    ):
        with pytest.raises(ValueError, match="scales its pixels itself"):
            act()
    assert ck.compositional_net(base, preprocess="efficientnet").num_classes == 3
    with pytest.raises(ValueError, match="Do not divide"):
        ck.teach_compositionality(base).predict(IMAGES / 255)


def test_a_model_that_standardises_each_image_takes_any_scale():
    base = tiny_cnn(layers.Lambda(tf.image.per_image_standardization))
    assert tiny_net(base, preprocess=None).pixel_range is None


def test_a_folder_serves_wherever_arrays_do(tmp_path):
    folder = ck.data.ImageFolder(write_folder(tmp_path, 4))
    grey = keras.Sequential([keras.Input((16, 16, 1)), layers.Conv2D(8, 4, 4)])
    for base in (tiny_cnn(), grey):
        model = tiny_net(base)
        history = model.fit(folder, validation_split=0.25, verbose=0).history
        assert model.class_names == NAMES and "val_accuracy" in history
        assert model.count_training_files(folder.paths) == 9  # The last of each class validates.
        images = next(iter(folder.dataset(16)))[0]
        images = tf.image.rgb_to_grayscale(images) if base is grey else images
        expected = model.explain(images)
        assert_allclose(model.predict(folder, verbose=0), expected["probabilities"], atol=1e-5)
        assert_allclose(model.explain(folder)["occlusion"], expected["occlusion"], atol=1e-3)
        accuracy = model.evaluate(folder, verbose=0, return_dict=True)["accuracy"]
        assert accuracy == pytest.approx(np.mean(expected["class_id"] == folder.labels))
