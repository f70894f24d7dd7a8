"""Masks and occlusion maps stay on their pixels, whatever a model does to its images first."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.backbones.stem import Stem, image_graph
from comp_keras.backbones.view import WHOLE, View, find_view
from comp_keras.teaching.objects import Objects, through_stem
from tests.helpers import open_file, small_net, stripes, tiny_classifier, tiny_cnn, tiny_net

# Each image has a red object, which is chosen, and a green one. Red and green are 0 elsewhere.
MASKS = np.zeros((4, 2, 48, 48), "float32")
MASKS[:, 0, 10:30, 12:24] = MASKS[:, 1, 26:40, 28:40] = 1
IMAGES = 255 * np.stack([MASKS[:, 0], MASKS[:, 1], np.full((4, 48, 48), 0.3, "float32")], axis=-1)


class Converter(layers.Layer):
    """Crops, resizes and scales each channel in one layer, as KerasHub's converters do."""

    def call(self, images):
        resized = keras.ops.image.resize(images, (24, 32), crop_to_aspect_ratio=True)
        return resized * np.float32([1 / 255, 1 / 250, 1 / 245])


class Augmenter(layers.Layer):
    def build(self, shape):
        self.steps = [layers.RandomRotation(0.3, seed=1), layers.RandomSaturation((0.5, 0.6))]

    def call(self, images, training=None):
        for step in self.steps if training else ():
            images = step(images)
        return images


MOVING = {
    "flip": lambda: layers.RandomFlip(seed=1),
    "rotation": lambda: layers.RandomRotation(0.3, fill_mode="constant", seed=1),
    "zoom": lambda: layers.RandomZoom(0.3, seed=1),
    "translation": lambda: layers.RandomTranslation(0.2, 0.2, seed=1),
    "shear": lambda: layers.RandomShear(0.2, 0.2, seed=1),
    "perspective": lambda: layers.RandomPerspective(1.0, 0.3, seed=1),
    "random crop": lambda: layers.RandomCrop(36, 36, seed=1),
    "centre crop": lambda: layers.CenterCrop(32, 24),
    "letterbox": lambda: layers.Resizing(40, 64, pad_to_aspect_ratio=True),
    "cropping": lambda: layers.Cropping2D(((8, 0), (0, 12))),
    "padding": lambda: layers.ZeroPadding2D(((12, 0), (0, 8))),
    "pipeline": lambda: layers.Pipeline([layers.RandomFlip(seed=1), layers.CenterCrop(40, 40)]),
    "converter": Converter,
    "own layer": Augmenter,
    "tf.image": lambda: layers.Lambda(tf.image.random_flip_left_right),
}


@pytest.mark.parametrize("in_preprocess", [False, True])
@pytest.mark.parametrize("make", MOVING.values(), ids=MOVING)
def test_masks_move_with_their_objects(make, in_preprocess):
    front = keras.Sequential([keras.Input((48, 48, 3)), make(), layers.Rescaling(2.0)])
    if in_preprocess:
        graph = image_graph(tiny_cnn(side=None), front, (48, 48))
    else:
        graph = image_graph(tiny_cnn(front, side=48), None)
    objects = Objects(MASKS[:, :1], MASKS[:, 1:], np.zeros((4, 1)), np.ones((4, 1), "float32"))
    move = tf.function(lambda x: through_stem(Stem(graph, training=True), x, objects))
    images, moved = move(IMAGES)
    for channel, masks in enumerate((moved.masks, moved.others)):
        shown, masks = images[..., channel].numpy(), masks.numpy()[:, 0] > 0
        shown = shown > shown.max() / 2
        assert (shown & masks).sum() > 0.85 * (shown | masks).sum()


def test_both_streams_get_the_same_augmentation():
    """A convolution of 1 x 1 sees only its own pixel, so Lc is 0 just where the streams line up."""
    augment = [
        layers.RandomFlip(),
        layers.RandomTranslation(0.2, 0.2),
        layers.RandomBrightness(0.5),
    ]
    base = keras.Sequential([keras.Input((48, 48, 3)), *augment, layers.Conv2D(4, 1)])
    taught = ck.teach_compositionality(base, num_classes=2, variant="object_only", swap_share=0)
    logs = taught.fit({"images": IMAGES, "masks": MASKS[:, 0]}, [0, 1, 0, 1], verbose=0).history
    assert logs["compositional_loss"][0] < 1e-9 < logs["masked_loss"][0]


def test_an_object_that_is_cropped_away_teaches_nothing():
    taught = ck.teach_compositionality(tiny_classifier(), preprocess=layers.CenterCrop(16, 16))
    masks = np.zeros((4, 48, 48), int)
    masks[:, :8, :8] = 1
    logs = taught.fit({"images": IMAGES, "masks": masks}, [0, 1, 2, 0], verbose=0).history
    assert logs["masked_loss"] == logs["compositional_loss"] == [0]
    assert taught.image_size == (48, 48)


def test_branches_that_only_resize_need_no_cut():
    inputs = keras.Input((16, 16, 3))
    small = layers.Conv2D(2, 1)(keras.ops.image.resize(inputs, (8, 8)))
    maps = layers.Concatenate()([layers.Resizing(16, 16)(small), layers.Conv2D(2, 1)(inputs)])
    assert ck.teach_compositionality(keras.Model(inputs, maps), num_classes=2).stem(True).is_empty


def test_a_layer_that_masks_cannot_follow_is_refused_by_name():
    def shake(images):
        return tf.image.random_hue(tf.image.random_flip_up_down(images), 0.1)

    with pytest.raises(ValueError, match="'shake' moves the images at random"):
        ck.teach_compositionality(tiny_classifier(layers.Lambda(shake, name="shake")))
    base = tiny_cnn(top=[layers.RandomFlip(name="late"), layers.Conv2D(2, 1)])
    with pytest.raises(ValueError, match=r"'late'.*must come after it"):
        ck.teach_compositionality(base, layers="conv", num_classes=2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("flip", WHOLE),
        ("centre crop", View(1 / 6, 5 / 6, 0.25, 0.75)),
        ("cropping", View(1 / 6, 1, 0, 0.75)),
        ("padding", View(-0.25, 1, 0, 7 / 6)),
        ("letterbox", View(0, 1, -0.3, 1.3)),
        ("converter", View(0.125, 0.875, 0, 1)),
    ],
)
def test_what_a_model_sees_is_found(name, expected):
    found = find_view(tiny_cnn(MOVING[name](), side=48), None, None)
    assert vars(found) == pytest.approx(vars(expected), abs=0.025)


@pytest.mark.parametrize("name", ["centre crop", "letterbox", "random crop"])
@pytest.mark.parametrize("in_preprocess", [False, True])
def test_the_occlusion_map_lies_on_the_pixels_of_the_input(name, in_preprocess):
    layer, (images, labels) = MOVING[name](), stripes(2, (48, 48))
    base = tiny_cnn(side=None) if in_preprocess else tiny_cnn(layer, side=48)
    model = tiny_net(base, preprocess=layer if in_preprocess else "raw", recipe="reference")
    model.adapt(images, labels, verbose=0)
    pair = images[[0, 0]]
    pair[1, 12:20, 24:32] = 255, 255, 0
    change = np.abs(np.diff(model.explain(pair, class_id=0)["occlusion"], axis=0))[0]
    centres = (np.argwhere(change > change.max() / 4).mean(axis=0) + 0.5) / change.shape
    assert_allclose(48 * centres, (16, 28), atol=2.5)


def test_a_view_cuts_and_places_as_slices_do():
    view, maps = View(0.25, 0.75, 0.0, 0.5), np.random.default_rng(0).random((1, 8, 8), "float32")
    assert_allclose(view.cut(maps), maps[:, 2:6, :4].repeat(2, 1).repeat(2, 2), atol=1e-6)
    placed = np.pad(maps, [(0, 0), (4, 4), (0, 8)], constant_values=-4)
    assert_allclose(view.place(maps, -4), placed, atol=1e-5)
    assert_allclose(view.place(maps[..., None], -4)[..., 0], placed, atol=1e-5)


@pytest.mark.slow
def test_a_model_that_crops_learns_from_boxes_and_is_exported(disc_photos, tmp_path):
    model = small_net("quick", tiny_cnn(layers.CenterCrop(56, 56), side=64))
    model.adapt(disc_photos, verbose=0)
    photo = disc_photos[0]
    scene = ck.explain_photo(model, photo.read(), photo.boxes)
    assert scene["class_id"].tolist() == photo.labels.tolist()
    disc = np.hypot(*np.mgrid[-1:1:48j, -1:1:48j]) < 1
    assert np.mean((scene["visible"][2] > 0.5) == disc) > 0.9
    assert ck.Explainer(model, disc_photos[:2]).plot_prediction(photo.read()).axes
    images = stripes(1, (64, 64))[0].astype("float32")
    for format, suffix in (("litert", "tflite"), ("onnx", "onnx")):
        served = open_file(ck.export(model, tmp_path / f"m.{suffix}"), format)(images)
        assert_allclose(served["occlusion"], model.explain(images)["occlusion"], atol=0.01)
