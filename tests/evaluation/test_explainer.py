import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.data.resizing import resize_array
from comp_keras.evaluation.explainer import patch_box
from tests.helpers import NAMES, small_classifier, small_cnn, small_net, stripes

IMAGES, LABELS = stripes(8)
DATA = ck.data.ImageArrays(IMAGES, LABELS, NAMES)


@pytest.fixture(scope="module")
def explainer(adapted):
    return ck.Explainer(adapted, DATA, verbose=False)


def strips(figure):
    figure.savefig(io.BytesIO())
    titled = [axes for axes in figure.axes if axes.get_title("left")]
    return {a.get_title("left"): [np.asarray(i.get_array()) for i in a.images] for a in titled}


def test_a_kernels_patches_are_the_nearest_of_distinct_images(adapted, explainer):
    assert sorted(explainer.kernels) == list(range(20))
    log_l = np.asarray(adapted.heads[0].vmf(adapted.backbone(IMAGES.astype("float32"))[0]))
    shown = strips(explainer.plot_kernels(explainer.kernels[:3]))
    for name, kernel, (title, patches) in zip(
        NAMES, explainer.kernels, shown.items(), strict=False
    ):
        assert title == f"kernel {kernel}, 100% {name}"
        maps = log_l[..., kernel]
        for patch, row in zip(patches, np.argsort(-maps.max(axis=(1, 2)))[:6], strict=True):
            cell = np.unravel_index(maps[row].argmax(), (8, 8))
            top, left, side = patch_box(IMAGES[row], (np.array(cell) + 0.5) / 8)
            crop = IMAGES[row, top : top + side, left : left + side]
            assert_allclose(patch, resize_array(crop, (72, 72)), atol=1)


def test_viewpoints_count_the_images_that_each_mixture_wins():
    model = small_net(layers="pool2", occlusion_prior=0.1)
    model.adapt(IMAGES, LABELS, verbose=0)
    wins = np.bincount(model.explain(IMAGES[LABELS == 1], 1)["mixture"])
    shown = strips(ck.Explainer(model, DATA, verbose=False).plot_viewpoints([1]))
    assert list(shown) == [f"1, mixture {m}: {n} images" for m, n in enumerate(wins) if n]
    assert all(image.mean(axis=(0, 1)).argmax() == 1 for row in shown.values() for image in row)


def test_supporting_parts_are_the_classs_own_and_lie_beside_the_occluder(explainer):
    image = stripes(1, seed=1)[0][2].repeat(2, axis=0).repeat(2, axis=1)
    image[:, :32] = 255
    figure = explainer.plot_prediction(image)
    assert figure.axes[0].get_title().startswith(NAMES[2])
    assert all(NAMES[2] in title for title in strips(figure))
    assert min(box.get_center()[0] for box in figure.axes[1].patches) > 16


@pytest.mark.slow
def test_the_parts_claim_only_their_share_of_the_decision(adapted, explainer):
    images, labels = stripes(3)
    heads_alone = small_net(layers="pool2", occlusion_prior=0.1)
    heads_alone.adapt(images, labels, verbose=0)
    figure = ck.Explainer(heads_alone, (images, labels), verbose=False).plot_prediction(images[0])
    assert "parts made 100% of the lead" in figure.axes[1].get_title()

    # On a clear image, the linear term leaves the heads only this factor.
    assert adapted.explain(images[:1])["hidden_share"][0] < 0.1
    factor, finest = 1 - adapted.linear_term.blend_weights[0], adapted.sublayers.finest_first[0]
    prediction = adapted.classify(adapted.features(images[:1]))
    rival, best = np.argsort(prediction.probabilities[0])[-2:]
    scores = np.asarray(adapted.heads[finest].temperature * prediction.head_scores[finest].scores)[
        0
    ]
    lead = np.log(prediction.probabilities[0, best] / prediction.probabilities[0, rival])
    title = explainer.plot_prediction(images[0]).axes[1].get_title()
    shown = float(title.split("parts made ")[1].split("%")[0])
    assert shown == pytest.approx(100 * factor * (scores[best] - scores[rival]) / lead, abs=2)


def test_images_of_differing_shapes_and_a_model_without_preprocessing():
    images = [*stripes(1, (32, 48))[0], *stripes(1, (56, 32))[0]]
    data = ck.data.ImageArrays(images, [0, 1, 2] * 2, NAMES)
    model = small_net("reference", small_cnn((None, None)), preprocess=None, occlusion_prior=0.1)
    model.adapt(data.dataset((32, 32), keep_aspect_ratio=True), verbose=0)
    explainer = ck.Explainer(model, data, layer="pool2", preprocess="raw", verbose=False)
    assert strips(explainer.plot_prediction(stripes(1, (32, 72))[0][0]))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m, e: ck.Explainer(small_classifier(), DATA), "no parts"),
        (lambda m, e: ck.Explainer(m, IMAGES), "ImageArrays"),
        (
            lambda m, e: ck.Explainer(m, ck.data.ImageArrays(IMAGES, LABELS + 1, "abcd")),
            "class_names",
        ),
        (lambda m, e: ck.Explainer(m, DATA, layer="conv1"), "pool1"),
        (lambda m, e: e.plot_kernels([20]), "from 0 to 19"),
        (lambda m, e: e.plot_viewpoints(["blue"]), "from 0 to 2"),
        (lambda m, e: e.plot_prediction(IMAGES), "one RGB image"),
    ],
)
def test_mistakes_are_named(adapted, explainer, act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act(adapted, explainer)
