"""Explaining photos with boxes, one record for each object."""

from collections.abc import Iterator

from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.photos import Photos
from comp_keras.explaining.photo_plot import plot_photo
from comp_keras.scenes.runner import SceneRunner
from comp_keras.scenes.summary import hidden_by
from comp_keras.workflows.coco_output import CocoOutput
from comp_keras.workflows.outputs import Pictures
from comp_keras.workflows.prediction import Record, describe


def predict_photos(
    classifier: PixelClassifier,
    photos: Photos,
    maps: Pictures | None = None,
    top: int | None = None,
    coco: CocoOutput | None = None,
) -> Iterator[Record | Exception]:
    """Yield a record for each object, or the error that its photo gave.

    `maps` gets a picture of each photo that has boxes, and `coco` all masks.
    """
    run = SceneRunner(classifier)
    for number, photo in enumerate(photos):
        if not len(photo.boxes):
            continue
        try:
            image = photo.read()
        except (ValueError, OSError) as error:
            yield error
            continue
        scene, shared = run(image, photo.boxes), {}
        if maps:
            picture = plot_photo(image, photo.boxes, scene)
            shared["map"] = str(maps.save(picture, photo.path.stem, "boxes"))
        if coco:
            coco.add(number, scene)
        for row, box in enumerate(photo.boxes.tolist()):
            outputs = {key: values[row] for key, values in scene.items() if key != "class_id"}
            yield {
                "file": str(photo.path),
                "object": row,
                "box": [round(edge, 2) for edge in box],
                "label": photos.class_names[photo.labels[row]],
                **describe(photo.path, outputs, classifier, top),
                **({"behind": hidden_by(scene, row)} if "in_front" in scene else {}),
                **shared,
            }
