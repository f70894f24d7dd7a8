"""Tiny synthetic data and models."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import safetensors.numpy
from keras import layers
from PIL import Image
from pycocotools import mask as mask_tools

import comp_keras as ck
from comp_keras.serving.single_file import open_content

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
NAMES = ["blue", "grün", "red $x^$"]
SMALL = {
    "auto": {"num_kernels": 12, "background_kernels": 8, "occluded_copies": 160},
    "paper": {"num_kernels": 12},
    "reference": {"num_kernels": 12},
}
SMALL["quick"] = SMALL["auto"]


def stripes(per_class, size=(32, 32), seed=0):
    """Noisy images of three classes, which differ in colour and in the stripes' direction."""
    rng = np.random.default_rng(seed)
    labels = np.tile(np.arange(3), per_class)
    rows, columns = np.mgrid[: size[0], : size[1]]
    images = rng.uniform(0, 50, (len(labels), *size, 3))
    for image, label in zip(images, labels, strict=True):
        image[..., 2 - label] += 120 + 80 * ((rows, columns, rows + columns)[label] // 2 % 2)
    return images.astype("uint8"), labels


def blobs(per_class, side=96, seed=0):
    """Smooth images of three classes, which differ in colour."""
    rng, labels = np.random.default_rng(seed), np.tile(np.arange(3), per_class)
    coarse = rng.uniform(0, 120, (len(labels), 5, 5, 3))
    coarse += 120 * np.eye(3)[2 - labels, None, None]
    images = [Image.fromarray(image.astype("uint8")).resize((side, side)) for image in coarse]
    return np.stack(images), labels


def small_cnn(size=(32, 32), top=None, scales=True):
    stack = [keras.Input((*size, 3)), *[layers.Rescaling(1 / 128, -1)] * scales]
    for number, filters in ((1, 12), (2, 16)):
        start = keras.initializers.GlorotUniform(number)
        stack += [
            layers.Conv2D(
                filters,
                3,
                2 if number == 1 else 1,
                "same",
                activation="relu",
                kernel_initializer=start,
                name=f"conv{number}",
            ),
            layers.MaxPooling2D(name=f"pool{number}"),
        ]
    return keras.Sequential(stack + (top or []))


def small_classifier(activation="softmax", classes=3, scales=True):
    top = [layers.GlobalAveragePooling2D(), layers.Dense(classes, activation)]
    return small_cnn(top=top, scales=scales)


def small_vit(size=(32, 32), leading=1, patching="convolution"):
    """One attention block on patches of 8 px, after `leading` further tokens, with a classifier."""
    images = keras.Input((*size, 3))
    x, rows, columns = layers.Rescaling(1 / 128, -1)(images), size[0] // 8, size[1] // 8
    if patching == "convolution":
        x = layers.Reshape((rows * columns, 16))(layers.Conv2D(16, 8, 8)(x))
    else:
        x = layers.Permute((1, 3, 2, 4))(layers.Reshape((rows, 8, columns, 24))(x))
        x = layers.Dense(16)(layers.Reshape((rows * columns, 192))(x))
    x = layers.ZeroPadding1D((leading, 0))(x) if leading else x
    x = layers.Add(name="block")([x, layers.MultiHeadAttention(2, 8)(x, x)])
    x = layers.LayerNormalization(name="final")(x)
    return keras.Model(images, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


def small_net(recipe="paper", base=None, **settings):
    settings = {"preprocess": "raw", "seed": 0, **SMALL[recipe], **settings}
    return ck.compositional_net(base or small_cnn(), 3, recipe=recipe, **settings)


def tiny_cnn(*front, side=16, top=()):
    """One convolution at stride 4, behind the layers `front`. It trains and traces quickly."""
    start = keras.initializers.GlorotUniform(1)
    convolution = layers.Conv2D(8, 4, 4, kernel_initializer=start, name="conv")
    return keras.Sequential([keras.Input((side, side, 3)), *front, convolution, *top])


def tiny_classifier(*front, side=16, classes=3, activation="softmax"):
    top = [layers.GlobalAveragePooling2D(), layers.Dense(classes, activation)]
    return tiny_cnn(*front, side=side, top=top)


def tiny_net(base=None, **settings):
    small = {"num_kernels": 6, "num_mixtures": 1, "num_occluders": 1, "occlusion_prior": 1e-4}
    return small_net(base=base or tiny_cnn(), **small | settings)


def with_masks(images):
    """Returns the `x` of teaching, with a square object off the middle of each image."""
    masks, side = np.zeros(images.shape[:3], "int32"), images.shape[1]
    masks[:, side // 8 : side * 5 // 8, side // 4 : side * 5 // 8] = 1
    return {"images": images, "masks": masks}


class Batches(keras.utils.PyDataset):
    """Serves arrays six rows at a time, and has the given attributes."""

    def __init__(self, *arrays, **attributes):
        super().__init__()
        self.arrays = arrays
        for name, value in attributes.items():
            setattr(self, name, value)

    def __len__(self):
        return -(-len(keras.tree.flatten(self.arrays)[0]) // 6)

    def __getitem__(self, number):
        return keras.tree.map_structure(lambda x: x[6 * number : 6 * number + 6], self.arrays)


def two_object_scenes(count=6, side=32, seed=0):
    """Returns `x` and multi-hot `y`, for images with two boxes of distinct classes."""
    rng = np.random.default_rng(seed)
    images = rng.uniform(0, 120, (count, side, side, 3)).astype("float32")
    masks = np.zeros((count, side, side), "int32")
    labels = np.stack([rng.permutation(3)[:2] for _ in range(count)])
    for row in range(count):
        for number in (1, 2):
            top, left = rng.integers(0, side // 2, 2) if number == 2 else (0, 0)
            length = side * (5 - number) // 8 + 1
            masks[row, top : top + length, left : left + length] = number
        for number in (1, 2):
            images[row, masks[row] == number, labels[row, number - 1]] += 130
    x = {"images": images, "masks": masks, "object_labels": labels}
    return x, np.eye(3, dtype="float32")[labels].sum(axis=1)


def biased_squares(count, usual=0.9, classes=2, seed=0, strength=40):
    """Returns `x`, labels and the class of each background, which is mostly the image's own.

    A background is plainly tinted. The square in its middle has a faint and noisy pattern.
    """
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    others = (labels + rng.integers(1, classes, count)) % classes
    grounds = np.where(rng.random(count) < usual, labels, others)
    images = rng.normal(100, 8, (count, 32, 32, 3)) + 60 * np.eye(3)[grounds, None, None]
    masks = np.zeros((count, 32, 32), "int32")
    masks[:, 8:24, 8:24] = 1
    rows, columns = np.mgrid[:16, :16] // 2 % 2
    patterns = np.stack([rows, columns, rows ^ columns])[..., None] - 0.5
    strengths = strength * np.eye(3)[labels] + rng.normal(0, 12, (count, 3))
    images[:, 8:24, 8:24] = 120 + np.tensordot(strengths, patterns, 1)
    return {"images": images.clip(0, 255).astype("uint8"), "masks": masks}, labels, grounds


def write_images(folder, images, labels, names=NAMES):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{row}.png")
    return folder


def write_folder(folder, per_class=8, seed=0):
    return write_images(folder, *stripes(per_class, (40, 48), seed))


def write_dinov2(folder, width=24, depth=2, **changes):
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 1 + 9, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": (width,),
        "layernorm.weight": (width,),
        "layernorm.bias": (width,),
    }
    attention = ["attention.query", "attention.key", "attention.value", "output.dense"]
    weights = {f"attention.{name}": (width, width) for name in attention}
    weights |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    weights |= {"norm1": (width,), "norm2": (width,)}
    for key in (f"encoder.layer.{number}" for number in range(depth)):
        shapes |= {f"{key}.{name}.weight": shape for name, shape in weights.items()}
        shapes |= {f"{key}.{name}.bias": shape[:1] for name, shape in weights.items()}
        shapes |= {f"{key}.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
    rng = np.random.default_rng(0)
    state = {key: rng.normal(0, 0.1, shape).astype("float32") for key, shape in shapes.items()}
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    config = {"model_type": "dinov2", "num_hidden_layers": depth, "num_attention_heads": 3}
    (folder / "config.json").write_text(json.dumps({**config, "layer_norm_eps": 1e-6, **changes}))


def write_vgg16(folder, width=8):
    """Writes a narrow VGG16 with random weights in timm's layout, and returns those weights."""
    rng, state = np.random.default_rng(0), {}
    for number in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28):
        shape = (width, width if number else 3, 3, 3)
        state[f"features.{number}.weight"] = rng.normal(0, 0.2, shape).astype("float32")
        state[f"features.{number}.bias"] = rng.uniform(0, 0.1, width).astype("float32")
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "vgg16"}))
    return state


def write_coco(folder, count=6):
    """Writes 40 x 30 images with two boxes each; returns the content, for `save_coco`."""
    folder.mkdir(parents=True, exist_ok=True)
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": 10 * i, "name": name} for i, name in enumerate(NAMES)]
    for row in range(count):
        image = np.full((30, 40, 3), 40, "uint8")
        for column, (left, right) in enumerate(((2, 22), (26, 38))):
            label = (row + column) % 3
            image[4:24, left:right, 2 - label] = 250
            box = [left, 4, right, 4, right, 24, left, 24]
            entry = {"image_id": 7 * row, "category_id": 10 * label, "segmentation": [box]}
            content["annotations"].append({"id": 2 * row + column, **entry})
        Image.fromarray(image).save(folder / f"{row}.png")
        content["images"].append(
            {"id": 7 * row, "file_name": f"{row}.png", "width": 40, "height": 30}
        )
    return content


def save_coco(folder, content, encoding="utf-8"):
    path = folder / "coco.json"
    path.write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    return path


def disc_photo(boxes, labels, rng):
    """Draws a striped disc in each box, in turn. Returns the photo, and what is seen of each."""
    image, (y, x) = rng.uniform(60, 110, (70, 130, 3)), np.mgrid[:70, :130] + 0.5
    masks = np.zeros((len(boxes), 70, 130), bool)
    for row, ((left, top, right, bottom), label) in enumerate(zip(boxes, labels, strict=True)):
        across, down = (
            (2 * x - left - right) / (right - left),
            (2 * y - top - bottom) / (bottom - top),
        )
        disc = np.hypot(across, down) < 1
        masks &= ~disc
        masks[row], image[disc] = disc, 20
        image[disc, 2 - label] = (190 + 60 * ((y, x, x + y)[label] // 2 % 2))[disc]
    return image.astype("uint8"), masks


def write_disc_photos(folder, count, seed=0, masks=None):
    """Writes photos in which the second disc hides some of the first, and returns their COCO file.

    `masks` maps what is seen of an object, and its box, to the mask in the file.
    """
    rng, images, annotations = np.random.default_rng(seed), [], []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        corners = np.add([[6, 8], [32, 14], [84, 20]], rng.integers(0, 7, (3, 2)))
        boxes, labels = np.hstack([corners, corners + 38]), rng.permutation(3)
        image, seen = disc_photo(boxes, labels, rng)
        Image.fromarray(image).save(folder / f"{number}.png")
        images.append({"id": 7 * number, "file_name": f"{number}.png", "height": 70, "width": 130})
        for box, label, mask in zip(boxes, labels.tolist(), seen, strict=True):
            entry = {"id": len(annotations) + 1, "image_id": 7 * number, "category_id": label}
            entry |= {"bbox": [*box[:2].tolist(), 38, 38], "area": int(mask.sum()), "iscrowd": 0}
            if masks:
                encoded = mask_tools.encode(np.asfortranarray(masks(mask, box), "uint8"))
                entry["segmentation"] = {**encoded, "counts": encoded["counts"].decode()}
            annotations.append(entry)
    categories = [{"id": key, "name": name} for key, name in enumerate(NAMES)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder / "boxes.json"


def open_file(path, format):
    return open_content(path.read_bytes(), format)


def run_python(code, *arguments, python=sys.executable):
    """Runs code in a fresh process, and returns what it printed."""
    command = [python, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout
