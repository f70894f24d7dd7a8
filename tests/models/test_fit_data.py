import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import comp_keras as ck
from comp_keras.models.fit_data import FitCall, read_labelled
from tests.helpers import NAMES, small_net, stripes, write_folder


def test_datasets_are_matched_to_the_model_by_name(tmp_path):
    model = small_net(class_names=NAMES)
    model.adapt(*stripes(8), verbose=0)
    write_folder(tmp_path, 2)
    for data in (
        ck.data.ImageFolder(tmp_path, NAMES[::-1]).dataset(32),
        keras.utils.image_dataset_from_directory(
            tmp_path, label_mode="categorical", class_names=NAMES[:0:-1], image_size=(32, 32)
        ),
    ):
        model.compile()  # The accuracy keeps to the first form of labels that it sees.
        assert model.evaluate(data, verbose=0, return_dict=True)["accuracy"] == 1
    with pytest.raises(ValueError, match=r"classes \['cow'\]"):
        model.evaluate(ck.data.ImageFolder(tmp_path, ["cow", *NAMES]).dataset(32))


def split_call(*args, **kwargs):
    call = FitCall(small_net(), args, kwargs, batch_size=5)
    call.split_off_validation()
    return call


def test_the_last_rows_validate_with_their_labels_and_weights():
    images, labels = stripes(4)
    call = split_call(list(images), labels, sample_weight=np.arange(12), validation_split=0.3)
    for data, rows in ((call.training, slice(8)), (call.validation, slice(8, 12))):
        assert_array_equal(data.x, images[rows])
        assert_array_equal(data.y, labels[rows])
        assert data.sample_weight.tolist() == list(range(12))[rows]
        assert data.batch_size == 5
    with pytest.raises(ValueError, match="leaves one part of the 12 images empty"):
        split_call(images, labels, validation_split=0.95)


def test_photos_give_their_class_names_and_are_split_whole(disc_photos):
    call = split_call(disc_photos, batch_size=4, validation_batch_size=7, validation_split=0.25)
    assert call.class_names == NAMES
    assert [photo.path for photo in call.validation.x] == [photo.path for photo in disc_photos[30:]]
    assert (len(call.training.x), call.training.batch_size, call.validation.batch_size) == (
        30,
        4,
        7,
    )


def test_a_datasets_classes_are_matched_in_any_letter_case():
    images, labels = stripes(1)
    data = ck.data.ImageArrays(images, labels, [name.upper() for name in NAMES[::-1]])
    matched = read_labelled(small_net(), NAMES, data.dataset(32)).x
    assert next(iter(matched))[1].numpy().tolist() == [2, 1, 0]
