import numpy as np
from numpy.testing import assert_array_equal

from comp_keras.compnet.batches import Batch
from comp_keras.compnet.feature_store import CachedData, FeatureStore

IMAGES = np.arange(6 * 4 * 2 * 3, dtype="float32").reshape(6, 4, 2, 3)


def fill(path, images=IMAGES, salt=0):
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


def test_other_images_another_backbone_or_another_file_are_not_reused(tmp_path):
    path = tmp_path / "features"
    fill(path)
    assert fill(path, np.concatenate([IMAGES[:1] + 1, IMAGES[:0:-1]])) == 1
    assert fill(path, IMAGES.reshape(6, 2, 4, 3)) == 6
    assert fill(path, IMAGES[[0, 1, 2, 2, 4, 2]], salt=1) == 4
    path.write_bytes(np.random.default_rng(0).bytes(5000))
    assert fill(path) == 6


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
