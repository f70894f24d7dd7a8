"""Models as Keras users and KerasHub really build them."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.models.image_runner import ImageRunner
from tests.helpers import stripes, tiny_classifier, tiny_cnn, tiny_net, with_masks

IMAGES, LABELS = stripes(1, (16, 16))
IMAGES = IMAGES.astype("float32")
# Close relatives of these are left out. `test_backbones.py` has ResNet, NASNet, Inception-ResNet.
FAMILIES = {
    "convnext": "ConvNeXtTiny",
    "densenet": "DenseNet121",
    "efficientnet": "EfficientNetB0",
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v3": "MobileNetV3Small",
    "vgg16": "VGG16",
    "xception": "Xception",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_wraps_as_the_transfer_learning_guide_builds_it(family):
    side = 75 if family == "xception" else 64
    network = getattr(keras.applications, FAMILIES[family])
    backbone = network(include_top=False, weights=None, input_shape=(side, side, 3))
    backbone.trainable = False
    inputs = keras.Input((side, side, 3))
    x = keras.Sequential([layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)])(inputs)
    x = backbone(getattr(keras.applications, family).preprocess_input(x), training=False)
    x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
    classifier = keras.Model(inputs, layers.Dense(1)(x))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    # One step runs sooner than its graph is traced.
    classifier.compile(keras.optimizers.Adam(1e-5), loss, metrics=["accuracy"], run_eagerly=True)
    images, labels = stripes(1, (side, side))[0][:2].astype("float32"), np.arange(2)
    own_names = tuple(layer.name for layer in backbone.layers)

    model = ck.compositional_net(classifier, preprocess="raw", recipe="paper", num_kernels=2)
    assert model.num_classes == 2 and all(n.startswith(own_names) for n in model.layer_names)
    fine, coarse = (maps.shape[1] for maps in model.backbone.outputs)
    assert 3 <= fine <= 5 and coarse < fine
    model.adapt(images, labels, backgrounds=images, verbose=0)
    assert_allclose(model.explain(images)["probabilities"].sum(axis=1), 1, atol=1e-5)

    taught, head = ck.teach_compositionality(classifier, preprocess="raw"), classifier.layers[-1]
    assert all(name.startswith(own_names) for name in taught.layer_names)
    before = head.bias.numpy()
    history = taught.fit(with_masks(images), 0 * labels, verbose=0).history
    assert np.isfinite(history["discriminative_loss"][0]) and "accuracy" in history
    assert "compositional_loss" not in history  # It could train nothing in a frozen backbone.
    assert_allclose(np.abs(head.bias.numpy() - before), 1e-5, rtol=0.1)


def stages(x):
    for number in (1, 2):
        x = layers.Conv2D(4, 3, 2, "same", name=f"conv{number}")(x)
    return x


class WithSideOutputs(layers.Layer):
    def call(self, maps):
        return {"maps": 2 * maps, "mean": keras.ops.mean(maps, axis=(1, 2))}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: stages(keras.applications.vgg16.preprocess_input(layers.RandomFlip()(x))), None),
        (lambda x: stages(layers.Reshape((16, 16, 3))(layers.Flatten()(x))), None),
        (lambda x: stages(layers.Resizing(64, 64)(x)), None),
        (lambda x: stages(keras.ops.image.resize(x, (8, 8))), None),
        (lambda x: WithSideOutputs(name="two")(stages(x))["maps"], ["conv1", "two:0"]),
        (
            lambda x: layers.Reshape((4, 4, 4), name="grid")(layers.Reshape((16, 4))(stages(x))),
            ["conv1", "grid"],
        ),
    ],
)
def test_feature_maps_are_found_behind_other_steps(build, expected):
    inputs = keras.Input((16, 16, 3))
    base = keras.Model(inputs, build(inputs))
    model = tiny_net(base)
    assert model.layer_names == (expected or ["conv1", "conv2"])
    assert ("conv2", 4, 4) in ck.feature_layers(base)
    assert_allclose(model.backbone(IMAGES)[1], base(IMAGES, training=False), atol=1e-3)
    taught = ck.teach_compositionality(base, num_classes=3)
    assert taught.train_on_batch(with_masks(IMAGES), LABELS, return_dict=True)["compositional_loss"]


class Encoder(layers.Dense):
    def call(self, tokens):
        return super().call(tokens), tokens[:0]  # As KerasHub's DeiT, it adds an empty output.

    def compute_output_shape(self, shape):
        return shape, shape


def test_a_transformer_is_read_at_the_tokens_that_it_uses():
    inputs = keras.Input((16, 16, 3))
    tokens, _ = Encoder(8, name="encoder")(layers.Reshape((16, 8))(tiny_cnn()(inputs)))
    model = tiny_net(keras.Model(inputs, tokens))
    assert model.layer_names == ["encoder:0"] and model.backbone(IMAGES).shape == (3, 4, 4, 8)


def test_no_default_layer_is_mere_pixels():
    assert tiny_net(tiny_cnn(layers.RandomContrast(0.1))).layer_names == ["conv"]
    dense = [layers.RandomFlip(), layers.Flatten(), layers.Dense(3)]
    for wrap in (ck.compositional_net, ck.teach_compositionality):
        with pytest.raises(ValueError, match="only pixels"):
            wrap(keras.Sequential([keras.Input((16, 16, 3)), *dense]))


def test_the_advice_for_images_without_channels_works():
    grey = [layers.Reshape((16, 16, 1)), layers.Conv2D(8, 4, 4, name="conv")]
    model = keras.Sequential([keras.Input((16, 16)), *grey])
    with pytest.raises(ValueError, match="channel axis") as refusal:
        tiny_net(model)
    advised = eval(str(refusal.value).split("`")[1], {"keras": keras, "model": model})
    assert tiny_net(advised).layer_names == ["conv"]


@keras.saving.register_keras_serializable("tests")
class Scaled(layers.Dense):
    """Its config lacks its factor, which the model's own config holds."""

    def __init__(self, units, factor=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.factor = factor

    def call(self, x):
        return self.factor * super().call(x)


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    """Has a config of its own, and a `preprocessor` that a call does not apply."""

    def __init__(self, factor):
        inputs = keras.Input((16, 16, 3))
        maps = Scaled(6, factor, name="scaled")(tiny_cnn()(inputs))
        super().__init__(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(maps)))
        self.factor, self.preprocessor = factor, layers.Rescaling(1 / 127.5, -1)

    def get_config(self):
        return {"factor": self.factor}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def test_a_kerashub_task_keeps_its_preprocessor_and_can_be_saved(tmp_path):
    task = Task(3.0)
    before, scaled = task.get_weights(), task.preprocessor(IMAGES)
    net, taught = tiny_net(task, preprocess=None), ck.teach_compositionality(task)
    net.adapt(IMAGES, LABELS, verbose=0)
    for model in (net, taught):
        model.save(tmp_path / f"{type(model).__name__}.keras")
    net, taught = map(keras.saving.load_model, sorted(tmp_path.iterdir()))
    maps = keras.Model(task.input, task.get_layer("scaled").output)(scaled)
    assert_allclose(net.features(IMAGES)[0], maps, atol=1e-5)
    assert not net.backbone.trainable_weights and len(task.trainable_weights) == 6
    assert_allclose(taught(IMAGES), task(scaled), atol=1e-5)
    served = ImageRunner(task).classify(IMAGES)["probabilities"]
    assert_allclose(served, keras.ops.softmax(task(scaled)), atol=1e-5)
    keras.tree.map_structure(assert_array_equal, task.get_weights(), before)
    with pytest.raises(ValueError, match="has its own `preprocessor`"):
        ck.teach_compositionality(task, preprocess="mobilenet")


def test_the_weights_of_such_a_backbone_lie_as_those_of_one_that_cannot_be_saved(tmp_path):
    task = Task(3.0)
    plain = tiny_net(keras.Model(task.input, task.output), preprocess=task.preprocessor)
    plain.adapt(IMAGES, LABELS, verbose=0)
    plain.save_weights(tmp_path / "m.weights.h5")
    rebuilt = tiny_net(Task(3.0))
    rebuilt.load_weights(tmp_path / "m.weights.h5")
    assert_array_equal(rebuilt.features(IMAGES), plain.features(IMAGES))


def test_a_sequential_without_an_input_and_with_a_pipeline_is_saved(tmp_path):
    front = layers.Pipeline([layers.RandomFlip(), layers.Rescaling(1 / 255)])
    base = keras.Sequential([front, layers.Conv2D(8, 4, 4), layers.Flatten(), layers.Dense(3)])
    base(IMAGES)
    net = tiny_net(base, preprocess=layers.Pipeline([layers.RandomZoom(0.1)]))
    net.adapt(IMAGES, LABELS, verbose=0)
    for model in (net, ck.teach_compositionality(base)):
        model.save(tmp_path / "m.keras")
        loaded = keras.saving.load_model(tmp_path / "m.keras")
        assert_allclose(loaded(IMAGES, training=False), model(IMAGES, training=False), atol=1e-6)


def test_a_compiled_classifier_leaves_a_compositional_net_its_recipe():
    base = tiny_classifier(classes=4)
    base.compile(keras.optimizers.Adam(0.5), "mse")
    model = ck.compositional_net(base, recipe="paper")
    assert model.num_classes == 4 and isinstance(model.optimizer, keras.optimizers.SGD)
