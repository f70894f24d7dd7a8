"""`comp-keras demo`: both methods from start to finish, on drawn images and with no download.

The sizes of the data and the models were set by hand, to be small enough for a laptop's CPU.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

from comp_keras.backbones.paper_cnns import paper_cnn
from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.outputs import note, require_writable, save_figure, save_page
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.core.labels import Crossentropy
from comp_keras.data.drawings import CLASS_NAMES, toy_photos, toy_scenes
from comp_keras.data.folders import ImageArrays
from comp_keras.data.formats.read import read_boxes
from comp_keras.data.images import walk_files
from comp_keras.data.occluders import KINDS, Occluders
from comp_keras.data.scenes import Scenes
from comp_keras.evaluation.context import guided_backpropagation, localization_mass
from comp_keras.evaluation.explainer import Explainer
from comp_keras.evaluation.metrics import top_k_accuracy
from comp_keras.evaluation.occlusion import evaluate_occlusion
from comp_keras.evaluation.outcomes import evaluate_boxes
from comp_keras.evaluation.photo_plot import plot_photo
from comp_keras.evaluation.plots import plot_maps, plot_occlusion
from comp_keras.evaluation.report import report_page
from comp_keras.models.image_runner import ImageRunner, class_scores
from comp_keras.serving.export import export
from comp_keras.teaching.model import teach_compositionality


def run(args: argparse.Namespace) -> None:
    require_writable(args.out)
    is_earlier_demo = (args.out / "drawings" / "train" / "drawing_001.png").is_file()
    if any(walk_files(args.out)) and not is_earlier_demo:
        raise FileExistsError(f"{args.out} holds other files than a demo's. Choose another --out.")
    train = _single_objects(320, seed=0)
    cnn = _train_small_cnn(train)
    _show_boxes(cnn, args.out)
    _show_occlusion(cnn, train, args.out)
    _show_teaching(args.out)
    print(f"\nPictures, models and exports are in {args.out}. Start with boxes.png.")


def _train_small_cnn(train: Scenes) -> keras.Model:
    """Return a plain classifier, which stands in for a pretrained backbone."""
    note("Training a small CNN with a dense head, on unoccluded pictures.")
    keras.utils.set_random_seed(0)
    cnn = paper_cnn("mnist", len(CLASS_NAMES), scale=0.5, image_size=64, max_convolutions=1)
    cnn.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    cnn.fit(train.images, train.object_labels[:, 0], epochs=8, verbose=0)
    return cnn


def _show_boxes(cnn: keras.Model, out: Path) -> None:
    """Adapt a CompositionalNet to photos with boxes, evaluate it, and explain one photo."""
    note("Drawing photos with boxes, and adapting a CompositionalNet to them.")
    train = read_boxes(toy_photos(out / "drawings" / "train", 120, seed=0))
    test = read_boxes(toy_photos(out / "drawings" / "test", 30, seed=1))
    model = _small_compositional_net(cnn, ["block2_pool", "block3_pool"], occluded_copies=400)
    model.adapt(train, verbose=0)
    model.save(out / "boxes.keras")

    runner = PhotoRunner(ImageRunner(model))  # It serves twice, since tracing it takes seconds.
    outcomes = evaluate_boxes(runner, test, ImageDecoder().decode)
    save_page(report_page(outcomes, "Drawings with boxes"), out / "report.html")
    accuracy = outcomes.summary()["accuracy"]
    print(f"Accuracy on {len(outcomes.rows)} boxes: {accuracy:.1%}", flush=True)

    crowded = max(test, key=lambda photo: np.sum(np.asarray(photo.occluded)))
    image = crowded.read()
    save_figure(plot_photo(image, crowded.boxes, runner(image, crowded.boxes)), out / "boxes.png")


def _show_occlusion(cnn: keras.Model, train: Scenes, out: Path) -> None:
    """Compare a CompositionalNet with the CNN's own head under occluders, and draw its maps."""
    note("Adapting another to single objects, and hiding them.")
    test, labels = _single_objects(64, seed=1), train.object_labels[:, 0]
    model = _small_compositional_net(cnn, ["block3_pool"], occluded_copies=2000)
    model.adapt(train.images, labels, verbose=0)
    data = ImageArrays(test.images, test.object_labels[:, 0], CLASS_NAMES, test.masks)
    for name, classifier in (("Dense head", cnn), ("CompositionalNet", model)):
        table = evaluate_occlusion(classifier, data, preprocess="raw", verbose=False)
        print(f"\n{name}\n{table}", flush=True)

    rng = np.random.default_rng(0)
    for image, mask, kind in zip(test.images, test.masks, KINDS, strict=False):
        occluded, _ = Occluders().paint(image, kind, "L1", rng, mask)
        result = model.explain(occluded[None])
        title = f"{CLASS_NAMES[result['class_id'][0]]} {result['probabilities'].max():.0%}"
        figure = plot_occlusion(occluded, result["occlusion"][0], title)
        save_figure(figure, out / f"occlusion_{kind}.png")
    explainer = Explainer(model, ImageArrays(train.images, labels, CLASS_NAMES), verbose=False)
    save_figure(explainer.plot_prediction(occluded), out / "parts.png")
    _save_and_export(model, out, "compositional_net")


def _show_teaching(out: Path) -> None:
    """Train one CNN plainly and one with masks, and compare their accuracy and back-traces."""
    train = toy_scenes(320, seed=0, image_size=32, objects=2)
    test = toy_scenes(200, seed=1, image_size=32, objects=2)
    header = f"{'Two objects per scene':<24}{'top-2 accuracy':>16}{'back-trace on the object':>26}"
    print(f"\n{header}", flush=True)
    traces = {}
    for title, with_masks in (("Plain CNN", False), ("Taught with masks", True)):
        model = _train_on_scenes(train, with_masks)
        accuracy = top_k_accuracy(test.labels, class_scores(model, test.images))
        print(f"{title:<24}{accuracy:>16.1%}{localization_mass(model, test):>26.1%}", flush=True)
        traces[title] = guided_backpropagation(model, test.images[:8], test.object_labels[:8, 0])
    save_figure(plot_maps(test.images[:8], traces), out / "back_traces.png")
    _save_and_export(model, out, "taught")


def _train_on_scenes(scenes: Scenes, with_masks: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = paper_cnn("mnist", len(CLASS_NAMES), scale=0.5, image_size=32, max_convolutions=2)
    batches = scenes.dataset(16, shuffle=True, seed=0)
    if with_masks:
        model = teach_compositionality(model, preprocess="raw", class_names=CLASS_NAMES, seed=0)
    else:
        batches = batches.map(lambda x, y: (x["images"], y))
    model.compile("adam", Crossentropy(from_logits=True))
    model.fit(batches, epochs=20, shuffle=False, verbose=0)
    return model


def _single_objects(count: int, seed: int) -> Scenes:
    return toy_scenes(count, seed=seed, image_size=64, object_scale=(0.9, 1))


def _small_compositional_net(
    cnn: keras.Model, layers: list[str], occluded_copies: int
) -> CompositionalNet:
    return compositional_net(
        cnn,
        len(CLASS_NAMES),
        layers=layers,
        preprocess="raw",
        class_names=CLASS_NAMES,
        seed=0,
        num_kernels=96,
        background_kernels=48,
        occluded_copies=occluded_copies,
    )


def _save_and_export(model: keras.Model, out: Path, name: str) -> None:
    model.save(out / f"{name}.keras")
    note(f"Exported {export(model, out / 'saved_models' / name)}.")
