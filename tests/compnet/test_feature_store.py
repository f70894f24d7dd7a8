import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_array_equal

from comp_keras.compnet.batches import Batch
from comp_keras.compnet.feature_store import CachedData, FeatureStore
from comp_keras.core.tensors import computation_digest
from tests.helpers import small_net, stripes

IMAGES = np.arange(6 * 4 * 2 * 3, dtype="float32").reshape(6, 4, 2, 3)


def fill(path, images=IMAGES, salt=""):
    """Stores images two at a time, checks what comes back, and counts those that were computed."""
    computed = []
    store = FeatureStore(lambda x: computed.extend(x) or [x, -x[:, :1]], 2, path, salt)
    rows = [row for pair in np.split(images, 3) for row in store.extend(pair)]
    store.drop_unused()
    assert_array_equal(store.stack(rows, 0), images)
    assert_array_equal(store.stack(rows[::-1], 1), -images[::-1, :1])
    return len(computed)


def test_a_file_cut_off_anywhere_resumes_after_its_last_whole_row(tmp_path):
    path = tmp_path / "features"
    assert (fill(path), fill(path)) == (6, 0)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        title = whole.index(b"\n") + 1
        assert fill(path) == 6 - 6 * max(0, length - title) // (len(whole) - title)
        assert path.read_bytes() == whole


def test_other_images_or_those_of_another_backbone_are_not_reused(tmp_path):
    path = tmp_path / "features"
    fill(path)
    assert fill(path, np.concatenate([IMAGES[:1] + 1, IMAGES[:0:-1]])) == 1
    assert fill(path, IMAGES.reshape(6, 2, 4, 3)) == 6
    assert fill(path, IMAGES[[0, 1, 2, 2, 4, 2]], salt="other") == 4


def test_an_image_that_comes_twice_in_one_run_is_not_counted_as_reused(tmp_path):
    for expected in (0, 12):
        store = FeatureStore(lambda x: [x], 1, tmp_path / "features")
        store.extend(IMAGES)
        store.extend(IMAGES)
        assert store.cache_hits == expected


def test_a_file_does_not_grow_with_the_runs(tmp_path):
    sizes = {
        (fill(tmp_path / "f", IMAGES + run), (tmp_path / "f").stat().st_size) for run in range(3)
    }
    assert len(sizes) == 1


def test_cached_data_is_shuffled_anew_and_keeps_labels_with_their_features():
    data = CachedData(FeatureStore(lambda x: [x], 1))
    data.add(Batch(IMAGES, np.arange(6), None))
    batches, epochs = data.dataset(6, np.random.default_rng(0)), []
    for x, labels, _ in batches.repeat(2):
        assert_array_equal(x["features"][0], IMAGES[labels])
        epochs.append(labels.numpy().tolist())
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == list(range(6))


@pytest.mark.parametrize("content", [b"PK my own features", b"comp", None])
def test_a_file_or_folder_that_is_not_a_cache_is_left_alone(content, tmp_path):
    path = tmp_path / "features"
    path.mkdir() if content is None else path.write_bytes(content)
    for method in (small_net().adapt, small_net().fit):
        with pytest.raises(FileExistsError, match="is not a feature cache"):
            method(*stripes(1), cache_features=path)
    assert list(tmp_path.iterdir()) == [path]
    assert content is None or path.read_bytes() == content


def test_a_cache_is_locked_until_the_last_epoch_ends_even_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(path := tmp_path / "features")
    data, second = stripes(2), small_net(layers="pool2")

    def start_another_run(logs):
        second.adapt(*data, cache_features=tmp_path / "link", verbose=0)

    callback = keras.callbacks.LambdaCallback(on_train_begin=start_another_run)
    with pytest.raises(FileExistsError, match="Another run uses the feature cache"):
        small_net(layers="pool2").fit(*data, cache_features=path, callbacks=[callback], verbose=0)
    start_another_run(None)
    assert second.adapted


def test_the_cache_is_keyed_by_all_that_the_features_depend_on_but_not_by_names():
    def digest(scale=0.5, activation="relu", bias="zeros", power=2.0, table=1.0, dtype=None):
        wide = tf.fill((8, 8, 3), table)  # A constant of this size is captured, and not copied in.

        class Own(layers.Layer):
            def call(self, x):
                return tf.cond(tf.reduce_sum(x) > 0, lambda: x**power * wide, lambda: x)

        start = {"kernel_initializer": "ones", "bias_initializer": bias, "dtype": dtype}
        stack = [
            Own(),
            layers.Rescaling(scale),
            layers.Conv2D(2, 1, activation=activation, **start),
        ]
        model = keras.Sequential([keras.Input((8, 8, 3)), *stack])
        return computation_digest(model.__call__, model.input_shape, model.weights)

    changes = {"scale": 1, "activation": "relu6", "bias": "ones", "power": 3.0, "table": 2.0}
    changed = [
        digest(**{key: value}) for key, value in (changes | {"dtype": "mixed_float16"}).items()
    ]
    assert len({digest() for _ in range(4)}) == 1
    assert len({digest(), *changed}) == 7
