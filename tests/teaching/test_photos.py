import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.data.photos import count_without_mask
from comp_keras.data.scenes import read_scene
from tests.helpers import (
    NAMES,
    save_coco,
    small_classifier,
    small_cnn,
    write_coco,
    write_disc_photos,
)


@pytest.fixture(scope="module")
def outlined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outlined")
    return ck.data.read_boxes(write_disc_photos(folder, 12, seed=3, masks=lambda mask, _: mask))


def without_masks(photos):
    return photos.replace(dataclasses.replace(photo, run_lengths=None) for photo in photos)


def overlap(photos, truth):
    found, true = (np.concatenate([photo.masks for photo in part]) for part in (photos, truth))
    return np.mean((found & true).sum(axis=(1, 2)) / (found | true).sum(axis=(1, 2)))


def test_found_masks_beat_the_boxes_and_given_ones_are_kept(outlined, box_model):
    photos = without_masks(outlined).with_classes(NAMES[::-1])
    partly = np.array([outlined[0].run_lengths[0], None, None], object)
    photos = photos.replace([dataclasses.replace(photos[0], run_lengths=partly), *photos[1:]])
    found = ck.add_masks(photos, box_model, verbose=0)
    assert overlap(found, outlined) > 0.8  # A box has 0.785 at best.
    assert_array_equal(found[0].masks[0], outlined[0].masks[0])
    assert count_without_mask(photos) == 35 and not count_without_mask(found)
    assert ck.add_masks(outlined, box_model) is outlined


def test_a_backbone_learns_the_masks_even_of_one_class(outlined):
    one = outlined.replace((dataclasses.replace(p, labels=0 * p.labels) for p in outlined), ["a"])
    found = ck.add_masks(without_masks(one), small_cnn((64, 64)), verbose=0)
    assert overlap(found, outlined) > 0.7
    assert found.counts() == {"a": 36}


def test_photos_are_read_as_a_coco_file_is_and_a_box_stands_for_a_missing_mask(tmp_path):
    path = save_coco(tmp_path, write_coco(tmp_path))
    photos, scenes = ck.data.read_boxes(path), ck.data.CocoInstances(path).scenes((30, 40))
    for part in (photos, without_masks(photos)):
        image, numbers, labels = read_scene(part, (30, 40), 1)
        assert_array_equal(image, scenes.images[1])
        assert_array_equal(numbers, scenes.masks[1])
        assert labels.tolist() == [*scenes.object_labels[1], -1]
    _, numbers, labels = read_scene(photos.with_classes(NAMES[:2]), (30, 40), 1)
    assert_array_equal(numbers, scenes.masks[1])
    assert labels.tolist() == [1, -1]


def test_fit_finds_masks_once_and_matches_classes_by_name(tmp_path, monkeypatch):
    def find(photos, *_, **__):
        calls.append(photos)
        return outlined

    outlined, calls = ck.data.read_boxes(save_coco(tmp_path, write_coco(tmp_path, 9))), []
    monkeypatch.setattr("comp_keras.teaching.photos.add_masks", find)
    boxed = without_masks(outlined)
    taught = ck.teach_compositionality(
        small_classifier("sigmoid"), class_names=NAMES[::-1], preprocess="raw"
    )
    taught.compile("adam")
    taught.fit(boxed, batch_size=2, epochs=30, validation_split=0.3, validation_freq=30, verbose=0)
    taught.fit(boxed, verbose=0)
    assert calls == [boxed] and int(taught.optimizer.iterations) == 3 * 30 + 1
    (scores,) = taught.predict(read_scene(outlined, (32, 32), 0)[0][None], verbose=0)
    assert (scores > 0.5).tolist() == [False, True, True]
    assert_allclose(
        taught.predict(boxed[:2], verbose=0)[0], scores, atol=1e-5
    )  # One row per photo.
    assert list(taught.evaluate(boxed, return_dict=True, verbose=0)) == ["accuracy", "loss"]


def test_an_unnamed_model_takes_the_photos_classes_and_mistakes_are_named(outlined):
    taught = ck.teach_compositionality(small_classifier(), preprocess="raw")
    with pytest.raises(ValueError, match="Leave `y` out"):
        taught.fit(outlined, np.zeros(12))
    history = taught.fit(outlined, validation_data=outlined[:2], verbose=0).history
    assert taught.class_names == NAMES and "val_compositional_loss" in history
    binary = ck.teach_compositionality(small_classifier("sigmoid", 1), preprocess="raw")
    with pytest.raises(ValueError, match="shows both or neither"):
        binary.fit(outlined.with_classes(NAMES[:2]))
