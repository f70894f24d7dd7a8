"""Adapting and fitting on photos with boxes."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.compnet.amodal.training_crops import CropStream, background_patches
from tests.helpers import NAMES, disc_photo, small_cnn, small_net, write_disc_photos

BOXES = np.float32([[10, 10, 50, 50], [32, 14, 72, 54], [90, 30, 126, 66]])


def test_fit_matches_classes_by_name_and_needs_no_size(disc_photos):
    names = NAMES[::-1]
    model = small_net(
        "paper", small_cnn((None, None)), layers="pool1", class_names=names, image_size=32
    )
    history = model.fit(disc_photos[:20], validation_split=0.25, epochs=2, verbose=0)
    assert model.knows_boxes and len(history.history["val_accuracy"]) == 2
    image, _ = disc_photo(BOXES, [0, 2, 1], np.random.default_rng(5))
    assert ck.explain_photo(model, image, BOXES)["class_id"].tolist() == [2, 0, 1]


def test_other_classes_and_needless_arguments_are_refused(disc_photos):
    with pytest.raises(ValueError, match=r"no box of the model's classes \['cow'\]"):
        small_net(class_names=[*NAMES[:2], "cow"]).adapt(disc_photos)
    with pytest.raises(ValueError, match="Leave `y` out"):
        small_net().fit(disc_photos, [0, 1])


def test_a_files_masks_teach_the_shapes(tmp_path):
    photos = ck.data.read_boxes(
        write_disc_photos(
            tmp_path,
            10,
            masks=lambda mask, box: mask & (np.indices(mask.shape)[0] < box[1::2].mean()),
        )
    )
    model = small_net()
    model.adapt(photos, verbose=0)
    shapes = model.sublayers.segmentation_head.shapes.numpy()
    assert model.class_names == NAMES
    assert shapes[:, :, 2:5, 4:8].mean() > 0.8 > 0.3 > shapes[:, :, 7:].mean()


def test_crops_carry_the_marks_of_their_boxes(disc_photos):
    def marked(photo):
        rows = np.arange(len(photo.boxes))
        return dataclasses.replace(photo, truncated=rows == 0, difficult=rows == 1)

    def flags(photos):
        batch = next(CropStream(photos.replace(map(marked, photos)), (8, 8), 3, 0).batches(None))
        return [(box.whole, box.marked, box.difficult) for box in batch.boxes[:3]]

    assert flags(disc_photos) == [(False, False, False), (False, True, True), (True, False, False)]
    assert flags(disc_photos[:2])[1] == (False, True, False)  # Too few to spare any.


def test_backgrounds_touch_no_box_and_no_ignored_region(disc_photos):
    photos = disc_photos[:10].with_classes(NAMES[:1])
    patches = background_patches(photos, np.random.default_rng(0))
    assert len(patches) >= 5
    assert max(patch.max() for patch in patches) < 130


@pytest.mark.parametrize("cache", [False, True])
def test_photos_train_at_the_batch_size_that_was_asked_for(disc_photos, cache):
    model = small_net(layers="pool2")
    model.fit(disc_photos[:8], batch_size=4, cache_features=cache, verbose=0)
    assert int(model.optimizer.iterations) == 8 * 3 // 4


@pytest.mark.parametrize("seed", range(3))
def test_whole_photos_are_held_out_with_a_fifth_of_each_class(disc_photos, seed):
    rng = np.random.default_rng(seed)
    photos = disc_photos.replace(
        dataclasses.replace(photo, labels=rng.choice(2, 3, p=[0.7, 0.3]).astype("int32"))
        for photo in disc_photos
    )
    photos[seed].labels[:] = 2  # This class lies in one photo alone.
    (batch,) = CropStream(photos, (4, 4), 3, 0).batches(rng, size=120)
    held_out = np.array([box.held_out for box in batch.boxes])
    assert not np.ptp(held_out.reshape(-1, 3).astype(int), axis=1).any()
    fractions = [held_out[batch.labels == label].mean() for label in range(3)]
    assert fractions == pytest.approx([0.2, 0.2, 0], abs=0.08) and not fractions[2]


def test_a_training_mask_is_the_whole_mask_resized_to_its_box(tmp_path):
    rng = np.random.default_rng(0)
    labels = write_disc_photos(tmp_path, 2, masks=lambda mask, box: rng.random(mask.shape) < 0.5)
    photos = ck.data.read_boxes(labels)
    for photo in photos:
        photo.boxes[:] = np.clip(photo.boxes + rng.uniform(-15, 15, (3, 4)), 0, [130, 70] * 2)
    (batch,) = CropStream(photos, (4, 4), 3, 0).batches(None)
    pairs = [pair for photo in photos for pair in zip(photo.masks, photo.boxes, strict=True)]
    for info, (mask, box) in zip(batch.boxes, pairs, strict=True):
        whole = Image.fromarray(mask.astype("uint8") * 255)
        expected = whole.resize((48, 48), Image.Resampling.BILINEAR, tuple(box.tolist()))
        assert np.mean(info.mask != (np.asarray(expected) > 127)) < 0.002


def test_predict_and_evaluate_take_photos_with_one_row_per_box(box_model, tmp_path):
    photos = ck.data.read_boxes(write_disc_photos(tmp_path, 3, seed=1))
    labels = np.concatenate([photo.labels for photo in photos])
    renamed = ck.data.Photos(photos, ["a", "b", "c"])  # Prediction does not look at the labels.
    probabilities = box_model.predict(renamed, batch_size=4, verbose=0)
    assert_array_equal(probabilities.argmax(axis=1), labels)
    logs = box_model.evaluate(photos.with_classes(NAMES[::-1]), return_dict=True, verbose=0)
    assert logs["accuracy"] == 1
    expected = -np.log(probabilities[range(9), labels]).mean()
    assert logs["classification_loss"] == pytest.approx(expected, abs=1e-4)


def test_a_saved_model_knows_its_training_photos_under_any_name(box_model, disc_photos, tmp_path):
    (tmp_path / "copy.png").write_bytes(disc_photos[3].path.read_bytes())
    others = ck.data.read_boxes(write_disc_photos(tmp_path, 2, seed=1))
    paths = [tmp_path / "copy.png", tmp_path / "missing.png", *(photo.path for photo in others)]
    assert box_model.count_training_files(paths) == 1
    assert box_model.count_training_files(photo.path for photo in disc_photos) == 40
