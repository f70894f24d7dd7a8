"""Records seeded results before a refactoring, and shows afterwards whether any has changed.

    python -m tests.release.seeded_results before.npz    # writes the file if it does not exist
    python -m tests.release.seeded_results before.npz    # compares with it if it does

Name some cases after the file to run only those. Only the public interface is used, so the script
runs on any release. Clustering amplifies rounding, so compare only runs from one machine.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import comp_keras as ck
from tests import helpers


def results_of(model, images):
    """Returns all weights that training sets, and the model's answers."""
    weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
    is_net = isinstance(model, ck.CompositionalNet)
    answers = model.explain(images) if is_net else {"outputs": model.predict(images, verbose=0)}
    return {"weights": np.sort(weights), **answers}


def adapt_case(recipe):
    model = helpers.small_net(recipe)
    model.adapt(*helpers.stripes(20), verbose=0)
    return results_of(model, helpers.stripes(2, seed=1)[0])


def fit_case(recipe, **options):
    model = helpers.small_net(recipe, occlusion_prior=0.1)
    logs = model.fit(*helpers.stripes(8), epochs=2, validation_split=0.25, verbose=0, **options)
    return results_of(model, helpers.stripes(2, seed=1)[0]) | logs.history


def thin_filter_case(folder):
    model = helpers.small_net("quick", helpers.small_cnn((96, 96)), thin_occluder_steps=20)
    model.adapt(*helpers.blobs(15), verbose=0)
    images = helpers.blobs(2, seed=1)[0]
    images[::2, :, ::4] = 255
    return results_of(model, images)


def photos_case(folder, recipe="auto", marked=False, **fit_options):
    photos = ck.data.read_boxes(helpers.write_disc_photos(folder, 24))
    if marked:
        photos = photos.replace(
            dataclasses.replace(photo, occluded=np.array([1, 0, 0])) for photo in photos
        )
    model = helpers.small_net(recipe, helpers.small_cnn((64, 64)), layers="conv2")
    if fit_options:
        model.fit(photos, verbose=0, **fit_options)
    else:
        model.adapt(photos, verbose=0)
    scene = ck.explain_photo(model, photos[0].read(), photos[0].boxes)
    named = {f"photo {key}": value for key, value in scene.items()}
    return results_of(model, helpers.stripes(1, (64, 64))[0]) | named


def crop_model_on_photo_case(folder):
    model = keras.saving.load_model(helpers.FIXTURES / "format_3" / "thin_filter.keras")
    photo = ck.data.read_boxes(helpers.write_disc_photos(folder, 1))[0]
    return dict(ck.explain_photo(model, photo.read(), photo.boxes))


def teaching_case(data=None, **settings):
    base = helpers.small_classifier("sigmoid")
    model = ck.teach_compositionality(base, preprocess="raw", seed=0, **settings)
    logs = model.fit(*(data or helpers.two_object_scenes()), epochs=2, batch_size=4, verbose=0)
    return results_of(model, helpers.stripes(2)[0]) | logs.history


def coco_case(folder):
    coco = ck.data.CocoInstances(helpers.save_coco(folder, helpers.write_coco(folder)))
    crops = ck.data.CocoCrops(coco)
    found = {"areas": coco.areas, "crop": crops.read(1), "hidden": crops.hidden_shares()}
    return found | coco.scenes(32).inputs


CASES = {
    "adapt_auto": lambda folder: adapt_case("auto"),
    "adapt_quick": lambda folder: adapt_case("quick"),
    "fit_paper": lambda folder: fit_case("paper"),
    "fit_reference_cached": lambda folder: fit_case("reference", cache_features=True),
    "fit_auto_cached": lambda folder: fit_case("auto", cache_features=folder / "features"),
    "thin_filter": thin_filter_case,
    "photos": photos_case,
    "photos_marked_occluded": lambda folder: photos_case(folder, marked=True),
    "photos_fit": lambda folder: photos_case(folder, "paper", batch_size=8, validation_split=0.25),
    "photos_fit_cached": lambda folder: photos_case(
        folder, "paper", batch_size=4, cache_features=True
    ),
    "crop_model_on_photo": crop_model_on_photo_case,
    "teaching": lambda folder: teaching_case(),
    "teaching_paper": lambda folder: teaching_case(mask_shrink="area", swap_share=0, objects="all"),
    "teaching_photos": lambda folder: teaching_case(
        [ck.data.read_boxes(helpers.write_disc_photos(folder, 8))]
    ),
    "coco": coco_case,
}


def run(names):
    results = {}
    for name in names:
        keras.utils.set_random_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            results |= {f"{name}: {key}": x for key, x in CASES[name](Path(folder)).items()}
    return {key: np.asarray(value) for key, value in results.items()}


def has_changed(before, after):
    if after is None or before.shape != after.shape:
        return True
    return not np.allclose(before, after, rtol=1e-4, atol=1e-5, equal_nan=True)


if __name__ == "__main__":
    path, names = Path(sys.argv[1]), sys.argv[2:] or list(CASES)
    results = run(names)
    if not path.exists():
        np.savez_compressed(path, **results)
        sys.exit()
    recorded = {key: value for key, value in np.load(path).items() if key.split(":")[0] in names}
    changed = [key for key, value in recorded.items() if has_changed(value, results.get(key))]
    print(f"{len(changed)} of {len(recorded)} results changed.", *changed, sep="\n")
    sys.exit(bool(changed))
