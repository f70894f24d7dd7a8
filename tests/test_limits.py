"""Input past each limit of the manual is refused from its size alone, before any long work."""

import struct
import zlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

import comp_keras as ck
from comp_keras.compnet.adaptation import sample
from comp_keras.compnet.batches import read_backgrounds
from comp_keras.data.formats.run_lengths import to_run_lengths
from comp_keras.serving.decoding import decode_image
from tests import label_writers as writers
from tests.helpers import small_cnn, small_net, stripes


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [("a.json", 2000), ("a.csv", 2000), ("a.xml", 20), ("a.txt", 20), ("data.yaml", 2)],
)
def test_file_sizes(name, megabytes, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(megabytes * 10**6 + 1)  # A sparse file.
    with pytest.raises(ValueError, match=f"{name} has over {megabytes:,} MB"):
        ck.data.read_boxes(tmp_path / name, format="kitti" if name == "a.txt" else None)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xml", "<annotation>" * 101), ("a.json", "[" * 200_000), ("data.yaml", "a: " + "[" * 5000)],
    ids=["xml", "json", "yaml"],
)
def test_nesting(name, text, tmp_path):
    with pytest.raises(ValueError, match=f"{name} is nested"):
        ck.data.read_boxes(writers.write(tmp_path / name, text))


@pytest.mark.parametrize("writer", [writers.coco, writers.voc, writers.yolo_folder, writers.table])
def test_boxes_in_a_file(writer, tmp_path):
    with pytest.raises(ValueError, match="over 5,000 boxes"):
        ck.data.read_boxes(writer(tmp_path, {"a": [("car", [0, 0, 9, 9])] * 5001}))


def test_boxes_in_a_call(box_model):
    with pytest.raises(ValueError, match="over 5,000 rows"):
        ck.explain_photo(box_model, stripes(1)[0][0], [[0, 0, 9, 9]] * 5001)


def test_pixels(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 14_000, 12_500, 8, 2, 0, 0, 0)
    file = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(file := file + b"\0\0\0\0IDAT")
    with pytest.raises(ValueError, match="over 170,000,000 pixels"), pytest.warns(RuntimeWarning):
        ck.data.read_image(tmp_path / "a.png")
    assert not decode_image(tf.constant(file))[1]


def test_a_chunk_longer_than_the_memory(tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", mock.Mock(side_effect=MemoryError))
    with pytest.raises(ValueError, match=r"a\.png is not a readable image \(it is damaged"):
        ck.data.read_image(tmp_path / "a.png")


def test_outlines():
    with pytest.raises(ValueError, match="outline of over 5,000,000"):
        to_run_lengths([[0, 0, 4000, 4000] * 400], (4000, 4000))


def test_head_size():
    with pytest.raises(ValueError, match="over the limit"):
        ck.compositional_net(small_cnn(), 10_000, recipe="paper", num_kernels=4096)


def test_images_per_class_are_counted_when_left_out(monkeypatch):
    monkeypatch.setattr(sample, "MAX_IMAGES_PER_CLASS", 3)
    with pytest.warns(UserWarning, match="leaves out 6 images past the first"):
        small_net().adapt(*stripes(5), verbose=0)


def test_only_the_backgrounds_that_are_used_are_read():
    class Backgrounds:
        def __len__(self):
            return 10**6

        def __getitem__(self, row):
            read.append(row)
            return np.zeros((8, 8, 3), "uint8")

    read = []
    read_backgrounds(Backgrounds(), 3)
    assert read == list(range(0, 10**6, 1000))
