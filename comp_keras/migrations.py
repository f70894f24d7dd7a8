"""All that we know of formats 1 to 5. The rest of the package knows only today's format.

An earlier file's config and weights are converted to today's as they load. Each format added:

1. Both models and their layers.
2. The thin filter, the calibrator, and a linear term on the coarsest layer.
3. The segmentation head, alpha as codes, and a taught model's `mask_shrink` and `swap_share`.
4. The scene probes, the record of training files, the validation, and a thin filter that judges the
   whole image instead of its middle.
5. Today's linear term, beside the earlier one, and kernels that follow the number of classes.

Until then, each of our additions had a group of its own in the file, with numbered weights.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from comp_keras.backbones.graph import image_shape
from comp_keras.core.aliases import Array, PathLike
from comp_keras.core.saved_files import ADDITIONS, FEEDING, FORMAT_VERSION, encoded, read_feeding


class _Group(NamedTuple):
    """The group of weights that an addition had in formats 2 to 5."""

    name: str
    since: int  # The first format that has it.
    addition: str  # Which of today's `Sublayers` takes its place.
    weights: Sequence[str]  # In the file's order, under today's names where they have one.


_CONVOLUTIONS = "down2 down4 down8 down16 wide alarm lift8 up8 lift4 up4 lift2 up2 pixels".split()  # noqa: SIM905
_FILTER_WEIGHTS = [f"{name}_{part}" for name in _CONVOLUTIONS for part in ("kernel", "bias")]
_GROUPS = [
    _Group(name, since, addition, weights.split())
    for name, since, addition, weights in (
        (
            "gauges",
            2,
            "calibrator",
            "calibrated hidden_shares class_directions most_hidden coefficients score_weights "
            "quantiles",
        ),
        ("thin_filter", 2, "thin_filter", f"scale offset {' '.join(_FILTER_WEIGHTS)} whole_image"),
        ("linear_term", 2, "linear_term", "kernel bias blend_weights"),
        (
            "outliner",
            3,
            "segmentation_head",
            "knows_boxes mean foreground_weights shapes kernel bias blend_weights",
        ),
        (
            "scene_probes",
            4,
            "probes",
            "fitted order_kernel ground_weight class_directions share_kernel share_bias",
        ),
        ("pooled_term", 5, "linear_term", "kernel bias blend_weights"),
    )
]
# What a model did before its config had these keys.
_RECIPE_BEFORE = {
    "thin_occluder_steps": 0,
    "calibrated": False,
    "linear_term": False,
    "rounded": False,
    "kernels_by_class": False,
}
_TEACHING_BEFORE = {"mask_shrink": "area", "swap_share": 0.0, "discount_background": False}
_RESIZING_BEFORE = "antialiased"
_JUDGED_SIDE = 128  # Before format 4, the thin filter judged only a middle of this size.
_FADE_WIDTH = 0.2  # Format 5 stored only where its linear term starts to fade.
# Before format 5, the default recipes had this many kernels however many classes there were.
# Since then they have four per class, up to a limit.
_SHARED_KERNELS, _KERNELS_PER_CLASS, _MOST_KERNELS = 256, 4, 1024


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's saved config as today's format has it."""
    config = {"resizing": _RESIZING_BEFORE} | config
    if "recipe" not in config:
        return _TEACHING_BEFORE | config
    recipe = _RECIPE_BEFORE | config["recipe"]
    recipe.pop("varied_copies", None)  # Augmented images are always varied now.
    return config | {"recipe": recipe}


def upgraded_entries(entries: dict[str, Array], feeding: dict[str, Any]) -> dict[str, Array]:
    """Return a model's own entries in a file. An earlier file gets the model's `feeding`."""
    stated = {"resizing": feeding["resizing"] or _RESIZING_BEFORE, "numbers_are_names": True}
    return {FEEDING: encoded(feeding | stated)} | entries


class ReadsEarlierFiles(keras.Model):
    """Lets a CompositionalNet load the weights of formats 1 to 5.

    Keras first gives a model its own entries. It then visits the model's attributes in the order
    of the alphabet, and gives each layer that it finds the group of that name. So while an earlier
    file is loading, the model shows readers under the earlier names. After the last of them, it
    converts what they have read, and loads that as if the file were today's.
    """

    sublayers: Any
    feeding: Any
    _version: int | None = None  # Of the `.keras` file that is loading. Weights files have none.
    _loading: "_Loading | None" = None

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        model = super().from_config(config, custom_objects)
        model._version = config["format_version"]
        return model

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._version = None
        _prepare_for_weights(self, filepath)
        super().load_weights(filepath, *args, **kwargs)

    def load_own_variables(self, store: Any) -> None:
        entries, load = {key: store[key] for key in list(store.keys())}, super().load_own_variables
        if {ADDITIONS, FEEDING} & set(entries) or self._version == FORMAT_VERSION:
            load(entries)
            return

        def finish(groups: Mapping[str, dict[str, Array]]) -> None:
            self._loading = None
            load(entries | _upgraded_additions(self.sublayers, groups, self._version))

        self._loading = _Loading(finish)

    @property
    def gauges(self) -> keras.Layer | None:
        return self._loading and self._loading.readers[0]

    @property
    def layers(self) -> list[keras.Layer]:
        return [*(self._loading.readers[1:] if self._loading else ()), *super().layers]


class _Loading:
    """One reader for each of `_GROUPS`. The last one passes all that they read to `finish`."""

    def __init__(self, finish: Callable[[Mapping[str, dict[str, Array]]], None]) -> None:
        found: dict[str, dict[str, Array]] = {}

        def reader_of(group: _Group) -> keras.Layer:
            def receive(store: Any) -> None:
                if count := len(store.keys()):
                    numbers = range(min(count, len(group.weights)))
                    found[group.name] = {group.weights[n]: store[str(n)] for n in numbers}
                if group is _GROUPS[-1]:
                    finish(found)

            return _reader(group.name, receive)

        self.readers = [reader_of(group) for group in _GROUPS]


def _reader(name: str, receive: Callable[[Any], object], base: type = keras.Layer) -> Any:
    """Return a layer without weights that passes its group on. Keras names groups by class."""
    reader = type(name, (base,), {"load_own_variables": lambda self, store: receive(store)})()
    reader.built = True
    return reader


def _upgraded_additions(
    sublayers: Any, groups: Mapping[str, dict[str, Array]], version: int | None
) -> dict[str, Array]:
    """Return today's entries for those of a model's additions that the file has."""
    additions = sublayers.additions
    for group in _GROUPS:
        is_due = group.addition in additions and group.since <= (version or 0)
        if is_due and group.name not in groups:
            raise ValueError(
                f"The file lacks the weights of `{group.name}`, which its format version has. "
                "It is damaged: restore it from a copy, or train the model again."
            )
    found = {
        group.addition: groups[group.name]
        for group in _GROUPS
        if group.name in groups and group.addition in additions
    }
    if "thin_filter" in found:
        found["thin_filter"] = _upgraded_filter(found["thin_filter"], sublayers.thin_filter.side)
    if "probes" in found:  # Their share was neither joined with the shapes' nor anchored.
        found["probes"] |= dict.fromkeys(("shape_weight", "anchor"), np.zeros((), "float32"))
    if "linear_term" in found:
        found["linear_term"] = _upgraded_linear_term(groups, sublayers)
    entries = {f"{name}.{key}": x for name, weights in found.items() for key, x in weights.items()}
    return entries | {ADDITIONS: encoded(list(found))}


def _upgraded_filter(weights: dict[str, Array], side: int) -> dict[str, Array]:
    margin = 0 if weights.pop("whole_image", 0) else max(0, side - _JUDGED_SIDE) // 2
    return weights | {"alarm_margin": np.array(margin, "float32")}


def _upgraded_linear_term(groups: Mapping[str, dict[str, Array]], sublayers: Any) -> dict[str, Any]:
    """Convert whichever of the two terms a model used. Format 5 holds the other one as zeros.

    The earlier term was a clear classifier on the coarsest layer's mean, which faded as
    (1 - hidden share)^4. Its three weights were the heads' loss, its own weight and their boost.
    """
    earlier = groups.get("linear_term")
    if "pooled_term" in groups and not (earlier and earlier["blend_weights"].any()):
        *blend, start = (term := groups["pooled_term"])["blend_weights"]
        return term | {"blend_weights": blend, "gate": [start + _FADE_WIDTH, _FADE_WIDTH, 1]}
    assert earlier is not None
    heads_loss, weight, boost = earlier["blend_weights"]
    depths = [head.vmf.kernels.shape[-1] for head in sublayers.heads]
    first, (depth, classes) = sum(depths[: sublayers.finest_first[-1]]), earlier["kernel"].shape
    kernel = np.zeros((2 * sum(depths), 2 * classes), "float32")
    kernel[first : first + depth, :classes] = weight * earlier["kernel"]
    bias = np.pad(weight * earlier["bias"], (0, classes))
    blend = [heads_loss, 0, boost]
    return {"kernel": kernel, "bias": bias, "blend_weights": blend, "gate": [1, 1, 4]}


def _prepare_for_weights(model: Any, path: PathLike) -> None:
    """Give a model the sizes that the same call gave it when an earlier weights file was saved.

    The default recipe had room for four mixtures, and before format 5 a fixed number of kernels.
    """
    if not model.heads[0].built and not read_feeding(path):
        # A `preprocess` that resizes used to take only images of its backbone's size.
        size = model.image_size or image_shape(model.backbone)[:2]
        if None not in size:
            model.take_image_size(size)
            model.build_sublayers(None)
    recipe = model.recipe
    if not model.heads[0].built or not recipe.kernels_by_class or recipe.num_mixtures != 1:
        return
    mixtures, kernels = max(_sizes_of_heads(path, len(model.heads)), default=(0, 0))
    sizes: dict[str, Any] = {"num_mixtures": None} if mixtures > 1 else {}
    grown = min(_KERNELS_PER_CLASS * model.num_classes, _MOST_KERNELS)
    if _SHARED_KERNELS == kernels - recipe.background_kernels < grown == recipe.num_kernels:
        sizes["num_kernels"] = _SHARED_KERNELS
    if sizes:
        _replace_heads(model, dataclasses.replace(recipe, **sizes))


def _sizes_of_heads(path: PathLike, count: int) -> list[tuple[int, ...]]:
    """Read the numbers of mixtures and of kernels of each head in a file."""
    sizes = []

    def note(store: Any) -> None:
        if keys := set(store.keys()):
            shape = store["shape"] if "codes" in keys else store["0"].shape
            sizes.append(tuple(map(int, shape[3:])))

    outline = _reader("outline", id, keras.Model)
    outline.heads = [_reader("CompositionalHead", id) for _ in range(count)]
    for head in outline.heads:
        head.mixture = _reader("mixture", note)
    outline.load_weights(path)
    return sizes


def _replace_heads(model: Any, recipe: Any) -> None:
    """Give a built model new heads for another recipe, and forget all that knew the old ones."""
    model.recipe, model._chosen = recipe, []
    with model.distribute_strategy.scope():
        for head, new in zip(model.heads, model.new_heads(), strict=True):
            new.build((None, *head.mixture.grid, head.vmf.kernels.shape[-1]))
            vars(head).update(vars(new))  # Keras lets a built model take no other layer object.
        if (optimizer := getattr(model, "optimizer", None)) is not None:
            model.optimizer = type(optimizer).from_config(optimizer.get_config())
    model.forget_graphs()
