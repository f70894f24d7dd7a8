import itertools
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from pycocotools import mask as mask_tools

from comp_keras.core.class_names import match_classes
from comp_keras.data import CocoInstances, Photo, Photos, read_boxes
from comp_keras.data.formats.read import LabelWarning
from comp_keras.data.formats.run_lengths import to_run_lengths
from tests import label_writers as writers
from tests.label_writers import CLASSES, WRITERS, as_objects, random_objects, write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
OBJECTS = random_objects()
BOXED = {stem: pairs for stem, pairs in OBJECTS.items() if pairs}
each_format = pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)


def one_coco_photo(folder, *entries, size=(40, 80), **changes):
    content = writers.coco_content({"a": []})
    content["images"][0] |= {"height": size[0], "width": size[1]}
    content["annotations"] = [{"image_id": 0, "category_id": 0, **entry} for entry in entries]
    if not (folder / "a.jpg").exists():
        writers.images(folder, ["a"])
    return write(folder / "a.json", json.dumps(content | changes))


@each_format
@pytest.mark.parametrize("seed", range(3))
def test_boxes_survive_a_round_trip(writer, seed, tmp_path):
    objects = random_objects(seed)
    photos = read_boxes(writer(tmp_path, objects))
    assert as_objects(photos) == {stem: pairs for stem, pairs in objects.items() if pairs}
    assert photos.class_names == CLASSES
    assert len(photos) == 4 - (writer is writers.table)
    assert not photos.skipped


@each_format
def test_files_as_windows_and_macos_save_them(writer, tmp_path):
    path = writer(tmp_path, OBJECTS)
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        if file.suffix == ".jpg":
            file.rename(file.with_name(unicodedata.normalize("NFD", f"{file.stem}.JPG")))
            continue
        text = file.read_text("utf-8").replace("\n", "\r\n\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
        if file.suffix in (".xml", ".txt") and file.stem in OBJECTS:
            file.rename(file.with_suffix(file.suffix.upper()))
    found = as_objects(read_boxes(path))
    assert {unicodedata.normalize("NFC", stem): pairs for stem, pairs in found.items()} == BOXED


@each_format
def test_a_missing_image_costs_only_its_own_boxes(writer, tmp_path):
    path = writer(tmp_path, OBJECTS)
    next(tmp_path.rglob("z.jpg")).unlink()
    photos = read_boxes(path)
    assert as_objects(photos) == {stem: BOXED[stem] for stem in BOXED if stem != "z"}
    assert photos.skipped == {"missing images": 1}


@each_format
def test_images_that_were_moved_are_found_where_the_user_says(writer, tmp_path):
    path, elsewhere = writer(tmp_path / "set", OBJECTS), tmp_path / "elsewhere"
    elsewhere.mkdir()
    for image in list(tmp_path.rglob("*.jpg")):
        shutil.move(image, elsewhere)
    with pytest.raises(ValueError, match=r"no usable box.*missing images.*`images`"):
        read_boxes(path)
    assert as_objects(read_boxes(path, images=elsewhere)) == BOXED


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=;\nBoxes of 2026;;;\n;;;\n" + text.replace(",", ";"),
        lambda text: text.replace("filename", " File Name").replace("xmin", "X_MIN"),
        lambda text: text.replace(",", ", ") + ",,,\n" + text.splitlines()[0],
    ],
)
@pytest.mark.parametrize("writer", [writers.table, writers.retinanet])
def test_tables_as_spreadsheets_save_them(writer, change, tmp_path):
    path = writer(tmp_path, OBJECTS)
    write(path, change(path.read_text("utf-8")))
    assert as_objects(read_boxes(path)) == BOXED


def test_decimal_commas_and_normalized_boxes_are_read_and_thousands_are_not_guessed(tmp_path):
    writers.images(tmp_path, ["a"])
    header = "filename;class;xmin;ymin;xmax;ymax\n"
    photos = read_boxes(write(tmp_path / "b.csv", f"{header}a.jpg;x;0,25;0,5;0,5;1\n"))
    assert photos[0].boxes.tolist() == [[20, 20, 40, 40]]
    assert "from 0 to 1" in photos.summary()
    with pytest.raises(ValueError, match=r"thousands or decimals, such as .*b.csv line 2"):
        read_boxes(write(tmp_path / "b.csv", f"{header}a.jpg;x;1;2;1.234;30\n"))


def test_bad_boxes_are_counted_by_cause_with_their_line(tmp_path):
    writers.images(tmp_path, ["a"])
    rows = ["-5,2,90,9,x", "9,2,3,9,x", "1,nan,3,9,x", "90,2,99,9,x", "1,2,3,9,", "-5,2,90,9,x"]
    path = write(tmp_path / "b.csv", "".join(f"a.jpg,{row}\n" for row in rows))
    with pytest.warns(LabelWarning, match=r"1 boxes that are empty or inverted, such as .*line 2"):
        photos = read_boxes(path)
    assert photos[0].boxes.tolist() == [[0, 2, 80, 9]]
    assert list(photos.skipped.values()) == [1] * 5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_follow_the_exif_rotation(orientation, tmp_path):
    pixels, exif = np.zeros((40, 80, 3), "uint8"), Image.Exif()
    pixels[8:16, 16:40], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif, quality=100)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))[..., 0] > 128
    # Only swapped sides can show that a tool drew on the stored pixels.
    for mask in [upright, pixels[..., 0] > 0][: 1 + (orientation > 4)]:
        encoded = mask_tools.encode(np.asfortranarray(mask, "uint8"))
        outline = {**encoded, "counts": encoded["counts"].decode()}
        entry = {"bbox": mask_tools.toBbox(encoded).tolist(), "segmentation": outline}
        photos = read_boxes(one_coco_photo(tmp_path, entry, size=mask.shape))
        assert_array_equal(photos[0].read()[..., 0] > 128, upright)
        assert_array_equal(photos[0].masks[0], upright)
        assert photos[0].boxes[0].tolist() == list(Image.fromarray(upright).getbbox())
        assert bool(photos.assumed) == (1 < orientation < 5)


def test_labels_are_scaled_from_their_stated_size_unless_it_cannot_be_right(tmp_path):
    stated = {"none": (0, 0), "small": (20, 40), "large": (400, 800), "other": (48, 64)}
    writers.images(tmp_path, [*stated, "exceeded"])
    for stem, size in stated.items():
        write(tmp_path / f"{stem}.xml", writers.voc_xml([("car", (10, 5, 30, 15))], size))
    write(tmp_path / "exceeded.xml", writers.voc_xml([("car", (10, 5, 70, 35))], (10, 20)))
    photos = read_boxes(tmp_path)
    assert {photo.path.stem: photo.boxes[0].tolist() for photo in photos} == {
        "none": [10, 5, 30, 15],
        "small": [20, 10, 60, 30],
        "large": [1, 0.5, 3, 1.5],
        "exceeded": [10, 5, 70, 35],
    }
    assert photos.skipped.total() == 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_is_scaled_and_turned_with_its_box_and_can_be_moved_back(orientation, tmp_path):
    pixels, exif = np.zeros((80, 160), "uint8"), Image.Exif()
    pixels[10:30, 20:60], pixels[30:50, 20:40], exif[274] = 255, 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif, quality=100)
    encoded = mask_tools.encode(np.asfortranarray(pixels[::2, ::2] // 255))
    entry = {
        "bbox": [10, 5, 20, 20],
        "segmentation": {**encoded, "counts": encoded["counts"].decode()},
    }
    (photo,) = read_boxes(one_coco_photo(tmp_path, entry))
    back = photo.reframing.inverse
    assert back.box(photo.boxes[0]) == (10, 5, 30, 25)
    assert back.mask(photo.run_lengths[0])["counts"] == encoded["counts"]
    if orientation not in (2, 3, 4):  # Those leave the size as it is, so labels count as upright.
        assert_array_equal(photo.masks[0], photo.read()[..., 0] > 128)


def test_a_name_that_fits_another_photo_or_several_is_not_guessed(tmp_path):
    for folder in ("train", "x", "y"):
        writers.images(tmp_path / folder, ["a"] if folder == "train" else ["b"])
    rows = [
        f"{name},1,2,3,{4 + n},c\n" for n, name in enumerate(["train/a.jpg", "val/a.jpg", "b.jpg"])
    ]
    photos = read_boxes(write(tmp_path / "boxes.csv", "".join(rows)))
    assert as_objects(photos) == {"a": [("c", [1, 2, 3, 4])]}
    assert photos.skipped == {"missing images": 1, "images whose name fits several files": 1}


def test_kitti_keeps_its_levels_and_dont_care_regions(tmp_path):
    writers.kitti(tmp_path, {"a": []})
    rest = "1 1 1 1 1 1 1"
    rows = f"Car 0.5 3 0 1 2 30 40 {rest} 0.9\nDontCare -1 -1 -10 5 6 7 8 {rest}\n"
    write(tmp_path / "label_2" / "a.txt", rows)
    photos = read_boxes(tmp_path / "label_2")
    assert photos.class_names == ["Car"]
    (photo,) = photos
    assert (photo.truncated[0], photo.occluded[0], photo.scores[0]) == (0.5, 3, 0.9)
    assert photo.ignored.tolist() == [[5, 6, 7, 8]]
    writers.images(tmp_path / "t" / "image_02" / "0007", ["000012"])
    write(tmp_path / "t" / "label_02" / "0007.txt", f"12 4 Van 0 0 0 1 2 30 40 {rest}\n")
    assert as_objects(read_boxes(tmp_path / "t")) == {"000012": [("Van", [1, 2, 30, 40])]}


def test_yolo_rows_with_scores_tracks_polygons_and_poses(tmp_path):
    writers.images(tmp_path, ["a"])
    box, square = "0.5 0.5 0.5 0.5", "0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"
    rows = [f"0 {box} 0.7", f"1 {box} 12", f"2 {square} 0.9", f"3 {box} 0.5 0.5 2", "4 40 20 9 9"]
    write(tmp_path / "a.txt", "\n".join(rows))
    photos = read_boxes(tmp_path)
    assert photos.class_names == ["0", "1", "2", "3"]
    assert photos[0].boxes.tolist() == [[20, 10, 60, 30]] * 4
    assert_array_equal(photos[0].scores, [0.7, np.nan, 0.9, np.nan])
    assert photos[0].masks.sum(axis=(1, 2)).tolist() == [0, 0, 800, 0]
    assert "outside 0 to 1" in photos.summary()
    assert read_boxes(tmp_path, classes=list("wxyz")).counts() == dict.fromkeys("wxyz", 1)


def test_several_formats_in_one_folder_are_named(tmp_path):
    writers.label_img(tmp_path, OBJECTS)
    writers.yolo_folder(tmp_path, {"a": OBJECTS["a"]})
    with pytest.raises(ValueError, match=r"several sets of labels: yolo .* voc .*`format`"):
        read_boxes(tmp_path)
    assert as_objects(read_boxes(tmp_path, format="voc")) == BOXED
    with pytest.raises(ValueError, match="`format` must be one of"):
        read_boxes(tmp_path, format="xml")


def test_classes_are_chosen_by_name_and_the_others_are_no_background(tmp_path):
    path = writers.voc(tmp_path, OBJECTS)
    photos = read_boxes(path, classes=[unicodedata.normalize("NFD", "vélo"), "car"])
    assert photos[0].labels.tolist() == [1, 0]
    assert photos[0].ignored.tolist() == [OBJECTS["a"][1][1]]
    assert match_classes(photos.class_names, ["Car", "VÉLO", "Vélo"]).tolist() == [-1, 0]
    assert photos[1:].class_names == photos.class_names
    with pytest.raises(ValueError, match=r"none of the classes \['bus'\]"):
        read_boxes(path, classes=["bus"])


def test_results_without_a_coco_file_are_matched_by_number(tmp_path):
    writers.images(tmp_path, ["000139"])
    entry = {"image_id": 139, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.25}
    path = write(tmp_path / "results.json", json.dumps([entry]))
    photos = read_boxes(path, classes={1: "person"})
    assert as_objects(photos) == {"000139": [("person", [1, 2, 4, 6])]}
    assert (photos[0].image_id, photos[0].scores.tolist()) == (139, [0.25])
    with pytest.raises(ValueError, match="Cannot tell which of the `classes`"):
        read_boxes(path, classes=["first", "second"])


@pytest.mark.parametrize(
    "outline",
    [
        [[1, 1, None, 2, 9, 9]],
        [[1, 1, 1e300, 2, 9, 9]],
        [[1, 1, 2, 2]],
        {"size": [40, 80], "counts": "52"},
        {"size": [40, 80], "counts": "ooooooooooo0"},
        {"size": [40, 80], "counts": [-1, 3201]},
        {"size": [80, 40], "counts": [1, 3199]},
        {"counts": 7},
        "text",
    ],
)
def test_a_bad_mask_costs_only_itself(outline, tmp_path):
    good = {"segmentation": [[2, 2, 6, 2, 6, 6, 2, 6]], "category_id": "5", "image_id": "0"}
    crowd = {"bbox": [0, 0, 9, 9], "iscrowd": 1}
    path = one_coco_photo(tmp_path, {"bbox": [1, 1, 8, 8], "segmentation": outline}, good, crowd)
    photos = read_boxes(path)
    assert photos[0].boxes.tolist() == [[1, 1, 9, 9], [2, 2, 6, 6]]
    assert photos[0].masks.sum(axis=(1, 2)).tolist() == [0, 16]
    assert photos[0].ignored.tolist() == [[0, 0, 9, 9]]
    assert photos.skipped.total() == 2


@pytest.mark.parametrize("seed", range(10))
def test_compressed_run_lengths_are_read_as_pycocotools_reads_them(seed):
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.random(rng.integers(2, 9, 2)) > 0.4, np.ones(rng.integers(1, 90, 2)))
    encoded = mask_tools.encode(np.asfortranarray(mask, "uint8"))
    assert to_run_lengths({**encoded, "counts": encoded["counts"].decode()}, mask.shape) == encoded


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "entities"),
        ("a.xml", "<annotation><object>", "not valid XML"),
        ("a.json", '{"images": []}', "not in COCO's instance format"),
        ("data.yaml", "train: gone", "names gone, which does not exist"),
        ("data.yaml", "train: .\nnames: .", "names ., which does not exist"),
        ("data.yaml", "train: .\nnames: [&a [x, x], [*a, *a]]", "`names`"),
        ("a.csv", "one,two\n1,2\n", "neither a header"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_files_are_refused_by_name(name, text, message, tmp_path):
    writers.images(tmp_path, ["a"])
    with pytest.raises(ValueError, match=message) as caught:
        read_boxes(write(tmp_path / name, text))
    assert name in str(caught.value)


def test_other_encodings_are_named(tmp_path):
    path = writers.table(tmp_path, OBJECTS)
    path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    with pytest.raises(ValueError, match=r"boxes\.csv is not UTF-8"):
        read_boxes(path)


@pytest.mark.parametrize("seed", range(5))
def test_masks_survive_a_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    mask = np.asfortranarray(rng.random((40, 80)) < rng.uniform(0.02, 0.98))
    mask[0, 0] = False
    listed = [len(list(run)) for _, run in itertools.groupby(mask.ravel("F"))]
    packed = mask_tools.encode(mask)["counts"].decode()
    for size, counts in (([40, 80], packed), (["40", "80"], list(map(str, listed)))):
        path = one_coco_photo(tmp_path, {"segmentation": {"size": size, "counts": counts}})
        assert_array_equal(read_boxes(path)[0].masks[0], mask)
        assert_array_equal(CocoInstances(path).scenes((40, 80)).masks[0], mask)

    (left, top, right, bottom), mask[:] = random_objects(seed)["a"][0][1], False
    mask[top:bottom, left:right] = True
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    write(tmp_path / "a.txt", " ".join(map(str, [0, *(corners / (80, 40)).ravel()])))
    one_coco_photo(tmp_path, {"segmentation": [corners.ravel().tolist()]})
    for name in ("a.txt", "a.json"):
        assert_array_equal(read_boxes(tmp_path / name)[0].masks[0], mask, name)


def test_names_that_are_typed_a_little_differently(tmp_path):
    path = writers.table(tmp_path, OBJECTS)
    text = path.read_text("utf-8").replace(" v1", "\N{NO-BREAK SPACE}v1").replace("car", "Car", 1)
    photos = read_boxes(write(path, text))
    assert as_objects(photos).keys() == BOXED.keys()
    assert photos.class_names == CLASSES
    assert read_boxes(path, classes=["Car", "car"]).counts()["Car"] == 1


def test_nothing_in_a_data_file_is_run(tmp_path):
    path, mark = writers.ultralytics(tmp_path, OBJECTS), tmp_path / "mark"
    code = f"download: !!python/object/apply:os.mkdir [{mark}]\n"
    assert as_objects(read_boxes(write(path, path.read_text("utf-8") + code))) == BOXED
    assert not mark.exists()


def test_real_sets(shared_data):
    for path, photos, boxes in (
        ("voc_photos/train", 667, 2074),
        ("voc_instances/test.json", 210, 607),
        ("kitti", 51, 194),
        ("coco_exports/labelme", 3, 12),
    ):
        found = read_boxes(shared_data / path)
        assert len(found) == photos
        assert sum(found.counts().values()) == boxes
    first = read_boxes(shared_data / "voc_photos/train")[0]
    assert first.boxes[0].tolist() == [12, 310, 84, 362]
    assert first.truncated[:2].tolist() == [False, True]


@pytest.mark.parametrize("root", ["/", "\\"])
def test_a_stray_slash_does_not_search_the_whole_disk(root, tmp_path):
    objects = random_objects()
    source = writers.darknet(tmp_path, objects)
    listing = next(tmp_path.rglob("train.txt"))
    write(listing, f"{listing.read_text('utf-8')}\n{root}\n{root}elsewhere.jpg")
    assert sum(len(photo.boxes) for photo in read_boxes(source)) == 9
    with pytest.raises(ValueError, match=r"data\.yaml names ., which does not exist"):
        read_boxes(write(tmp_path / "data.yaml", f"train: {root}\nnames: [a]"))


def test_added_photos_join_their_classes_by_name():
    def photos(names, labels, **options):
        photo = Photo(Path(names[0]), (9, 9), np.ones((len(labels), 4)), np.array(labels, "int32"))
        return Photos([photo], names, **options)

    first = photos(["bus", "car"], [1, 0], category_ids={"bus": 1, "car": 2})
    second = photos(["tram", "Car"], [0, 1, -1], category_ids={"tram": 1, "Car": 2})
    first.skipped.add_named("damaged", "a.jpg")
    second.skipped.add_named("damaged", "b.jpg")
    both = first + second
    assert both.counts() == {"bus": 1, "car": 2, "tram": 1}
    assert [photo.labels.tolist() for photo in both] == [[1, 0], [2, 1, -1]]
    assert both.skipped.lines() == ["2 damaged, such as a.jpg", "also b.jpg"]
    assert not both.category_ids and (first + first).category_ids == first.category_ids
    assert second[0].labels.tolist() == [0, 1, -1] and first.skipped["damaged"] == 1
    with pytest.raises(TypeError):
        first + list(second)
