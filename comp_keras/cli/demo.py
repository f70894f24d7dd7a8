"""`comp-keras demo`

Both methods from start to finish, on drawn pictures. Each function yields its tables.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from comp_keras.backbones.paper_cnns import paper_cnn
from comp_keras.cli.console import note
from comp_keras.cli.outputs import require_writable
from comp_keras.compnet.amodal.explain import explain_photo
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.core.aliases import Note
from comp_keras.core.files import atomic_write
from comp_keras.core.labels import Crossentropy
from comp_keras.data.drawings import CLASS_NAMES, toy_photos, toy_scenes
from comp_keras.data.folders import ImageArrays
from comp_keras.data.formats.read import read_boxes
from comp_keras.data.occluders import KINDS, Occluders
from comp_keras.data.scenes import Scenes
from comp_keras.evaluation.context import guided_backpropagation, localization_mass
from comp_keras.evaluation.explainer import Explainer
from comp_keras.evaluation.metrics import top_k_accuracy
from comp_keras.evaluation.occlusion import evaluate_occlusion
from comp_keras.evaluation.outcomes import evaluate_photos
from comp_keras.evaluation.photo_plot import plot_photo
from comp_keras.evaluation.plots import plot_maps, plot_occlusion
from comp_keras.evaluation.report import report_page
from comp_keras.models.image_runner import ImageRunner, class_scores
from comp_keras.serving.export import export
from comp_keras.teaching.model import teach_compositionality


def run(args: argparse.Namespace) -> None:
    require_writable(args.out)
    cnn = small_cnn(note)
    for tables in (
        show_photos(cnn, args.out, note),
        show_compositional_net(cnn, args.out, note),
        show_teaching(args.out, note),
    ):
        for text in tables:
            print(text, flush=True)
    print(f"\nPictures, models and exports are in {args.out}. Start with boxes.png.")


def small_cnn(note: Note) -> keras.Model:
    note("Training a small CNN with a dense head, on unoccluded pictures.")
    train = _single_objects(320, seed=0)
    keras.utils.set_random_seed(0)
    cnn = paper_cnn("mnist", len(CLASS_NAMES), scale=0.5, image_size=64, max_convolutions=1)
    cnn.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    cnn.fit(train.images, train.object_labels[:, 0], epochs=8, verbose=0)
    return cnn


def show_photos(cnn: keras.Model, out: Path, note: Note) -> Iterator[str]:
    note("Drawing photos with boxes, and adapting a CompositionalNet to them.")
    train, test = (
        read_boxes(toy_photos(out / "drawings" / part, count, seed=seed))
        for seed, (part, count) in enumerate((("train", 120), ("test", 30)))
    )
    model = _wrapped(cnn, ["block2_pool", "block3_pool"], copies=400)
    model.adapt(train, verbose=0)
    model.save(out / "boxes.keras")
    outcomes = evaluate_photos(ImageRunner(model), test, verbose=False)
    with atomic_write(out / "report.html") as draft:
        draft.write_text(report_page(outcomes, "Drawings with boxes"), "utf-8")
    yield f"Accuracy on {len(outcomes.rows)} boxes: {outcomes.summary()['accuracy']:.1%}"
    crowded = max(test, key=lambda photo: np.sum(np.asarray(photo.occluded)))
    image = crowded.read()
    scene = explain_photo(model, image, crowded.boxes)
    _save(plot_photo(image, crowded.boxes, scene), out / "boxes.png")


def show_compositional_net(cnn: keras.Model, out: Path, note: Note) -> Iterator[str]:
    note("Adapting another to single objects, and hiding them.")
    train, test = _single_objects(320, seed=0), _single_objects(64, seed=1)
    labels = train.object_labels[:, 0]
    model = _wrapped(cnn, ["block3_pool"], copies=2000)
    model.adapt(train.images, labels, verbose=0)
    data = ImageArrays(test.images, test.object_labels[:, 0], CLASS_NAMES, test.masks)
    for name, classifier in (("Dense head", cnn), ("CompositionalNet", model)):
        yield f"\n{name}\n{evaluate_occlusion(classifier, data, preprocess='raw', verbose=False)}"

    rng = np.random.default_rng(0)
    for image, mask, kind in zip(test.images, test.masks, KINDS, strict=False):
        occluded, _ = Occluders().paint(image, kind, "L1", rng, mask)
        result = model.explain(occluded[None])
        title = f"{CLASS_NAMES[result['class_id'][0]]} {result['probabilities'].max():.0%}"
        _save(
            plot_occlusion(occluded, result["occlusion"][0], title), out / f"occlusion_{kind}.png"
        )
    explainer = Explainer(model, ImageArrays(train.images, labels, CLASS_NAMES), verbose=False)
    _save(explainer.plot_prediction(occluded), out / "parts.png")
    model.save(out / "compositional_net.keras")
    note(f"Exported {export(model, out / 'saved_models' / 'compositional_net')}.")


def show_teaching(out: Path, note: Note) -> Iterator[str]:
    train, test = (
        toy_scenes(n, seed=seed, image_size=32, objects=2) for seed, n in enumerate((320, 200))
    )
    yield f"\n{'Two objects per scene':<24}{'top-2 accuracy':>16}{'back-trace on the object':>26}"
    traces = {}
    for title, teaches in (("Plain CNN", False), ("Taught with masks", True)):
        keras.utils.set_random_seed(0)
        model = paper_cnn("mnist", len(CLASS_NAMES), scale=0.5, image_size=32, max_convolutions=2)
        batches = train.dataset(16, shuffle=True, seed=0)
        if teaches:
            model = teach_compositionality(model, preprocess="raw", class_names=CLASS_NAMES, seed=0)
        else:
            model.compile("adam", Crossentropy(from_logits=True))
            batches = batches.map(lambda x, y: (x["images"], y))
        model.fit(batches, epochs=20, shuffle=False, verbose=0)
        accuracy = top_k_accuracy(test.labels, class_scores(model, test.images))
        yield f"{title:<24}{accuracy:>16.1%}{localization_mass(model, test):>26.1%}"
        traces[title] = guided_backpropagation(model, test.images[:8], test.object_labels[:8, 0])
    _save(plot_maps(test.images[:8], traces), out / "back_traces.png")
    model.save(out / "taught.keras")
    note(f"Exported {export(model, out / 'saved_models' / 'taught')}.")


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft:
        figure.savefig(draft)


def _single_objects(count: int, seed: int) -> Scenes:
    return toy_scenes(count, seed=seed, image_size=64, object_scale=(0.9, 1))


def _wrapped(cnn: keras.Model, layers: list[str], copies: int) -> CompositionalNet:
    return compositional_net(
        cnn,
        len(CLASS_NAMES),
        layers=layers,
        preprocess="raw",
        class_names=CLASS_NAMES,
        seed=0,
        num_kernels=96,
        background_kernels=48,
        occluded_copies=copies,
    )
