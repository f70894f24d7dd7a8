import gc
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.compnet import examples, initialize
from comp_keras.compnet.adapt import Adaptation
from comp_keras.compnet.recipe import FITTED
from tests.helpers import NAMES, small_cnn, small_net, stripes, two_object_scenes

IMAGES, LABELS = stripes(8)
UNSEEN, UNSEEN_LABELS = stripes(6, seed=1)


def accuracy(model):
    return np.mean(np.argmax(model(UNSEEN), axis=1) == UNSEEN_LABELS)


def ready(recipe="paper", **settings):
    model = small_net(recipe, **settings)
    model.adapt(IMAGES, LABELS, verbose=0)
    return model


def assert_same_weights(a, b, atol=1e-6):
    for first, second in zip(a.get_weights(), b.get_weights(), strict=True):
        assert_allclose(first, second, atol=atol)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return IMAGES[8 * index : 8 * index + 8], LABELS[8 * index : 8 * index + 8]


def test_the_default_recipe_classifies_and_finds_occluders(adapted):
    hidden = UNSEEN.copy()
    hidden[:, :, :16] = 255
    result = adapted.explain(hidden)
    assert_array_equal(result["class_id"], UNSEEN_LABELS)
    assert_allclose(result["probabilities"], adapted.predict(hidden, verbose=0), atol=1e-5)
    assert result["occlusion"].shape == (18, 8, 8)
    assert (result["occlusion"][:, :, :3] > 0).all()
    assert np.mean(result["occlusion"][:, :, 5:] < 0) > 0.95
    assert list(adapted.fitted_settings) == ["pool1", "pool2"]
    assert set(adapted.fitted_settings["pool1"]) == set(FITTED)


def test_the_map_is_reported_without_the_margin_of_a_fitted_prior(adapted):
    given = ready("quick", layers="pool2", occlusion_prior=0.3)
    for model, margin in ((adapted, 1), (given, 0)):
        result, maps = model.explain(UNSEEN), model.features(UNSEEN.astype("float32"))[0]
        own = model.heads[0](maps, class_id=result["class_id"])["occlusion"]
        assert_allclose(result["occlusion"], own - margin, atol=1e-3)


def test_explaining_a_given_class(adapted):
    wrong = (UNSEEN_LABELS + 1) % 3
    result = adapted.explain(UNSEEN, wrong, batch_size=5)
    assert_array_equal(result["class_id"], wrong)
    assert result["occlusion"].mean() > adapted.explain(UNSEEN)["occlusion"].mean() + 1
    assert_allclose(adapted.explain(UNSEEN, 1)["occlusion"][0], result["occlusion"][0], atol=1e-4)
    with pytest.raises(ValueError, match="`class_id` 3 is out of range"):
        adapted.explain(UNSEEN, 3)
    with pytest.raises(ValueError, match="one per image"):
        adapted.explain(UNSEEN, [0, 1])


def test_every_kind_of_data_adapts_alike():
    expected = ready()
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(5)
    assert accuracy(expected) == 1
    for data in ((dataset,), (Batches(),), (IMAGES, np.eye(3)[LABELS]), (iter(dataset),)):
        model = small_net()
        model.adapt(*data, verbose=0)
        assert_same_weights(model, expected, atol=1e-3)


def test_progress_goes_to_standard_error(capsys):
    small_net().adapt(IMAGES, LABELS)
    output = capsys.readouterr()
    assert "Learning the classes" in output.err
    assert not output.out


@pytest.mark.parametrize("recipe", ["auto", "reference"])
def test_classes_of_three_images_and_of_one(recipe):
    rows = np.concatenate(
        [np.flatnonzero(label == LABELS)[:n] for label, n in enumerate((8, 3, 1))]
    )
    model = small_net(recipe, layers="pool2", num_kernels=200)
    model.adapt(IMAGES[rows], LABELS[rows], verbose=0)
    assert accuracy(model) == 1


def test_backgrounds_of_any_size_and_cut_outs_become_occluders():
    yellow = np.tile(np.array([230, 220, 20, 255], "uint8"), (20, 20, 1))
    yellow[:2] = 0
    model = small_net(
        "auto", layers="pool1", **dict.fromkeys(["spatial_smoothing", "class_smoothing"], 0.5)
    )
    model.adapt(IMAGES, LABELS, backgrounds=[np.zeros((50, 70, 3), "uint8"), yellow], verbose=0)
    hidden = UNSEEN.copy()
    hidden[:, :16] = yellow[5, 5, :3]
    assert (model.explain(hidden)["occlusion"][:, :3] > 0).all()
    assert model.fitted_settings["pool1"]["class_smoothing"] == 0.5


def test_the_quick_recipe_classifies_and_calibrates_with_one_mixture():
    model = ready("quick", layers="pool2")
    assert accuracy(model) == 1
    assert model.fitted_settings["pool2"]["num_mixtures"] == 1
    assert np.isfinite(model.explain(UNSEEN)["hidden_share"]).all()


def test_a_setting_that_is_left_open_gets_the_default_recipes_value():
    model = ready("paper", layers="pool2", centered=None, num_mixtures=None)
    settings = model.fitted_settings["pool2"]
    assert (settings["centered"], settings["num_mixtures"], accuracy(model)) == (True, 1, 1)


def test_recipes_hold_their_sources_settings():
    paper, code = (
        ck.compositional_net(small_cnn(), 3, recipe=name) for name in ("paper", "reference")
    )
    for model, weights, models in ((paper, (0.1, 5, 1), 5), (code, (0, 3, 3), 7)):
        recipe, head = model.recipe, model.heads[0]
        assert (recipe.weight_decay, recipe.vmf_weight, recipe.mixture_weight) == weights
        assert (recipe.concentration, recipe.occlusion_prior, recipe.temperature) == (30, 0.6, 2)
        assert head.mixture.mixtures.shape == (8, 8, 3, 4, 512)
        assert head.competition.occluders.shape == (models, 512)
        assert float(model.optimizer.learning_rate) == pytest.approx(0.01)
    assert (type(paper.optimizer), paper.optimizer.momentum) == (keras.optimizers.SGD, 0.9)
    weight = keras.Variable([0.0, 0.0])
    code.optimizer.apply([tf.constant([1e-7, -3.0])], [weight])
    assert_allclose(weight, [-0.01, 0.01], rtol=2e-3)  # PyTorch's first Adagrad step is the rate.


def test_the_reference_recipe_takes_any_shape_and_decays_its_rate():
    parts = [stripes(2, size) for size in ((32, 48), (56, 32))]
    signature = (tf.TensorSpec((None, None, None, 3), "uint8"), tf.TensorSpec((None,), "int64"))
    data = tf.data.Dataset.from_generator(lambda: iter(parts), output_signature=signature)
    model = small_net("reference", small_cnn((None, None)), layers="pool2")
    history = model.fit(data, epochs=2, cache_features=True, verbose=0).history
    assert model.heads[0].mixture.grid == (7, 6)
    assert int(model.optimizer.iterations) == 4  # The cache keeps the batches of six.
    assert float(model.optimizer.learning_rate) == pytest.approx(0.01 * 0.98**2)
    assert np.isfinite(history["loss"]).all()
    assert model.explain(stripes(1, (40, 80))[0])["occlusion"].shape == (3, 5, 10)


@pytest.mark.parametrize("recipe", ["paper", "reference"])
def test_the_logged_terms_follow_the_equations(recipe):
    model = ready(recipe, layers="pool2", backbone_learning_rate=1e-5)
    weights = np.linspace(0, 2, len(UNSEEN))
    logs = model.evaluate(UNSEEN, UNSEEN_LABELS, sample_weight=weights, return_dict=True, verbose=0)
    head, features = model.heads[0], model.backbone(UNSEEN.astype("float32"))
    outputs, rows = head(features, class_id=UNSEEN_LABELS), np.arange(len(UNSEEN))
    log_l = head.vmf(features)
    own = np.asarray(head.mixture(log_l))[rows, :, :, UNSEEN_LABELS, outputs["mixture"]] - np.log(
        0.4
    )
    visible = (own * (np.asarray(outputs["occlusion"]) <= 0)).mean(axis=(1, 2))
    score = np.asarray(outputs["scores"])[rows, UNSEEN_LABELS]
    chance = np.asarray(outputs["probabilities"])[rows, UNSEEN_LABELS]
    expected = {
        "classification_loss": np.mean(weights * -np.log(chance)),
        "weight_loss": sum(np.square(w).sum() for w in model.backbone.get_weights()),
        "vmf_loss": np.mean(weights * (1 - np.max(log_l, axis=-1) / 30).mean(axis=(1, 2))),
        "mixture_loss": -np.mean(weights * (visible if recipe == "paper" else score)),
    }
    factors = (1, 0.1, 5, 1) if recipe == "paper" else (1, 0, 3, 3)
    expected["loss"] = np.dot(factors, list(expected.values()))
    if recipe == "reference":  # A term whose weight is zero is not logged.
        del expected["weight_loss"]
    del logs["accuracy"]
    assert logs == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_fit_adapts_once_on_training_rows_and_trains_only_the_head():
    model, expected = small_net(), small_net()
    expected.adapt(IMAGES[:18], LABELS[:18], verbose=0)
    model.fit(IMAGES, LABELS, epochs=0, validation_split=0.25, verbose=0)
    assert_same_weights(model, expected)
    model.compile(
        keras.optimizers.Adam(1e-3), metrics=["accuracy", keras.metrics.TopKCategoricalAccuracy(2)]
    )
    history = model.fit(
        IMAGES, np.eye(3)[LABELS], epochs=3, validation_split=0.25, verbose=0
    ).history
    assert history["loss"][-1] < history["loss"][0]
    assert history["val_accuracy"][-1] == history["val_top_k_categorical_accuracy"][-1] == 1
    assert_same_weights(model.backbone, expected.backbone, atol=0)
    assert_same_weights(model.heads[0].competition, expected.heads[0].competition)
    assert not np.allclose(model.heads[0].vmf.kernels, expected.heads[0].vmf.kernels)


def test_class_weights_equal_sample_weights_with_and_without_the_cache():
    options = [
        {"sample_weight": np.array([0.5, 1, 3])[LABELS]},
        {"class_weight": {0: 0.5, 1: 1, 2: 3}},
        {"class_weight": {0: 0.5, 2: 3}, "cache_features": True},
    ]
    totals = [
        small_net(layers="pool2")
        .fit(IMAGES, LABELS, shuffle=False, verbose=0, **option)
        .history["loss"][0]
        for option in options
    ]
    assert_allclose(totals, totals[0], rtol=1e-3)


def test_the_cache_reads_each_image_once():
    reads = []

    class Counted(Batches):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    model = small_net()
    logs = model.fit(Counted(), epochs=3, validation_data=Counted(), cache_features=True, verbose=0)
    assert reads == [0, 1, 2] * 4  # Each set is checked by its first batches, and then cached.
    expected = model.evaluate(IMAGES, LABELS, return_dict=True, verbose=0)["loss"]
    assert logs.history["val_loss"][-1] == pytest.approx(expected, rel=1e-3)


def test_a_cache_file_of_other_images_or_weights_is_not_used(tmp_path):
    expected, other_base = ready(), small_cnn()
    other_base.get_layer("conv1").bias.assign(np.ones(12))
    for stale, order in (
        (small_net(), slice(None, None, -1)),
        (small_net(base=other_base), slice(None)),
    ):
        stale.fit(IMAGES[order], LABELS[order], epochs=0, cache_features=tmp_path / "f", verbose=0)
        model = small_net()
        model.fit(IMAGES, LABELS, epochs=0, cache_features=tmp_path / "f", verbose=0)
        assert_same_weights(model, expected)


def test_the_backbone_trains_at_its_own_rate_and_the_users_model_stays():
    base = small_cnn()
    base.get_layer("conv1").trainable = False
    before = base.get_weights()
    model = ready(base=base, backbone_learning_rate=1e-4)
    kernels = model.heads[0].vmf.kernels.numpy()
    model.compile(keras.optimizers.Adam(1e-2))
    model.train_on_batch(IMAGES, LABELS)
    assert np.abs(model.backbone.get_weights()[0] - before[0]).max() == pytest.approx(
        1e-4, rel=0.01
    )
    assert np.abs(model.heads[0].vmf.kernels - kernels).max() == pytest.approx(1e-2, rel=0.01)
    assert all(map(np.array_equal, before, base.get_weights()))
    assert [layer.trainable for layer in base.layers] == [True, False, True, True, True]


def test_endless_data_and_generators():
    endless = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).repeat().batch(12)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        small_net().fit(endless, verbose=0)
    with pytest.raises(ValueError, match="call `adapt` with another generator"):
        small_net().fit(batch for batch in [(IMAGES, LABELS)])
    model = small_net()
    model.fit(endless, steps_per_epoch=2, verbose=0)
    model.fit((b for b in itertools.repeat((IMAGES, LABELS))), steps_per_epoch=1, verbose=0)
    assert int(model.optimizer.iterations) == 3


@pytest.mark.slow
def test_mixed_precision_under_xla(mixed_float16):
    model = small_net(
        layers="pool2", concentration=100, backbone_learning_rate=1e-4, weight_decay=0
    )
    model.compile(jit_compile=True)
    history = model.fit(IMAGES, LABELS, epochs=12, verbose=0).history
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert history["loss"][-1] < history["loss"][0]
    assert accuracy(model) == 1


def test_loaded_weights_count_as_adapted(adapted, tmp_path):
    adapted.save_weights(tmp_path / "m.weights.h5")
    model = small_net("auto")
    model.load_weights(tmp_path / "m.weights.h5")
    model.fit(IMAGES[:1], LABELS[:1], epochs=0, verbose=0)  # Adapting would miss two classes.
    assert_allclose(model(UNSEEN), adapted(UNSEEN), atol=1e-6)


def test_a_backup_is_restored_without_adapting(tmp_path):
    def backup():
        return [keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)]

    first, second = small_net(), small_net()
    first.fit(IMAGES, LABELS, callbacks=backup(), verbose=0)
    second.fit(IMAGES[:1], LABELS[:1], callbacks=backup(), verbose=0)
    assert_same_weights(first, second)
    assert int(second.optimizer.iterations) == 1


def test_preprocessing_and_a_free_size_are_saved(tmp_path):
    model = small_net(
        base=small_cnn((None, None), scales=False), preprocess="vgg16", class_names=NAMES
    )
    model.save(tmp_path / "new.keras")
    model = keras.saving.load_model(tmp_path / "new.keras")
    assert not model.adapted
    model.adapt(IMAGES, LABELS, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (loaded.class_names, loaded.image_size) == (NAMES, (32, 32))
    assert loaded.fitted_settings == model.fitted_settings
    prepared = keras.applications.vgg16.preprocess_input(UNSEEN.astype("float32"))
    scores = [
        head(maps)["scores"]
        for head, maps in zip(model.heads, model.backbone(prepared), strict=True)
    ]
    assert_allclose(loaded(UNSEEN), tf.nn.softmax(2 * sum(scores)), atol=1e-4)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m.predict(IMAGES, verbose=0), "not been adapted"),
        (lambda m: m.explain(IMAGES), "not been adapted"),
        (lambda m: ck.export(m, "unused"), "not been adapted"),
        (lambda m: m.fit(IMAGES, LABELS + 1), "Label 3 is out of range"),
        (lambda m: m.adapt(IMAGES, LABELS - 1), "Label -1 is out of range"),
        (lambda m: m.adapt(IMAGES, np.eye(4)[LABELS]), "same number of classes"),
        (lambda m: m.adapt(IMAGES, LABELS.astype(str)), "class_names"),
        (lambda m: m.adapt(IMAGES, LABELS[:5]), "24 images but 5 labels"),
        (lambda m: m.adapt(IMAGES), "Labels are missing"),
        (lambda m: m.adapt(IMAGES, LABELS % 2), r"no training image of the classes \['2'\]"),
        (lambda m: m.adapt(IMAGES[:, :20], LABELS), r"shape \(batch, 32, 32, 3\)"),
        (lambda m: m.adapt(IMAGES * np.nan, LABELS), "NaN"),
        (lambda m: m.adapt(IMAGES, LABELS, backgrounds=IMAGES[0]), "backgrounds"),
        (lambda m: m.fit("photos/train"), r"ImageFolder\(folder\)"),
        (lambda m: m.adapt(ck.data.toy_scenes(2)), r"\.dataset"),
        (lambda m: m.fit(tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))), r"\.batch\(32\)"),
        (lambda m: m.save("unused.h5"), "End the name in .keras"),
        (lambda m: small_net(base=m), "base_model"),
        (lambda m: small_net(layers=-1), "pool2"),
        (lambda m: small_net(num_kernel=3), "Did you mean `num_kernels`"),
        (lambda m: small_net(occlusion_prior=2), "occlusion_prior"),
        (lambda m: small_net("reference", small_cnn((None, None)), image_size=20_000), "Lower"),
        (lambda m: small_net(image_size=64), "takes only"),
        (lambda m: small_net(class_names=["a"]), "3 names"),
        (lambda m: small_net(preprocess="vgg"), "vgg16"),
        (lambda m: ck.compositional_net(small_cnn(), 3, recipe="best"), "`recipe` must be one of"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act(small_net())


def test_a_list_of_images_and_a_readers_dataset_train_as_arrays_do():
    expected, data = ready(), ck.data.ImageArrays(IMAGES, LABELS, NAMES)
    for arguments in ((list(IMAGES), list(LABELS)), (data.dataset(32),)):
        model = small_net()
        model.fit(*arguments, epochs=0, verbose=0)
        assert_same_weights(model, expected, atol=1e-3)


def test_classes_beyond_the_clustered_sample_count_in_full(monkeypatch):
    expected = ready(num_mixtures=1, spatial_smoothing=0.5)
    monkeypatch.setattr(initialize, "CLUSTERED_IMAGES", 3)
    assert_same_weights(ready(num_mixtures=1, spatial_smoothing=0.5), expected, atol=1e-5)
    assert accuracy(ready(occlusion_prior=0.1)) == 1


def test_mistakes_after_adapting_are_named(adapted):
    with pytest.raises(ValueError, match=r"shape \(batch, 32, 32, 3\)"):
        adapted.predict(np.zeros((2, 48, 48, 3)), verbose=0)
    with pytest.raises(ValueError, match="batch axis"):
        adapted.explain(IMAGES[0])
    with pytest.raises(ValueError, match="class number from 0 to 2"):
        adapted.evaluate(tf.data.Dataset.from_tensors((IMAGES, LABELS + 1)), verbose=0)


def test_a_failed_adapt_changes_nothing_and_what_is_left_out_is_counted():
    model = small_net(base=small_cnn((None, None)))
    with pytest.raises(ValueError, match="no training image"):
        model.adapt(stripes(1, (16, 16))[0], [0, 0, 0], verbose=0)
    images, labels = stripes(4)
    rows = np.eye(3)[labels]
    rows[:2] = [[0, 0, 0], [1, 1, 0]]
    with pytest.warns(UserWarning, match="leaves out 2 images whose label row"):
        model.adapt(images, rows, verbose=0)
    assert_array_equal(model.predict(list(images), verbose=0).argmax(axis=1), labels)


@pytest.mark.slow
def test_a_model_that_is_dropped_leaves_no_graph_behind():
    def graphs_after_a_fold(recipe):
        small_net(recipe, layers="pool2").fit(*stripes(4), verbose=0)
        ck.teach_compositionality(small_cnn(), num_classes=3).fit(*two_object_scenes(), verbose=0)
        keras.utils.clear_session()
        gc.collect()
        return sum(issubclass(type(thing), tf.Graph) for thing in gc.get_objects())

    assert graphs_after_a_fold("paper") >= graphs_after_a_fold("quick")


def test_arguments_work_as_one_would_guess_or_are_reported():
    model = ck.compositional_net(small_cnn(), 3, recipe=ck.Recipe(num_kernels=7))
    assert model.recipe.num_kernels == 7
    model, (images, labels) = small_net(), stripes(4)
    with pytest.raises(ValueError, match=r"`backgrounds` range from 0 to 0\."):
        model.adapt(images, labels, backgrounds=list(images[:2] / 255), verbose=0)
    model.adapt(images, labels, verbose=0)
    batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(3)
    with pytest.warns(UserWarning, match="`backgrounds` has no effect"):
        model.fit(batches, backgrounds=images, cache_features=True, verbose=0)
    assert int(model.optimizer.iterations) == 4


@pytest.mark.parametrize("recipe", ["paper", "reference"])
def test_with_all_additions_off_their_steps_equal_the_published_ones(recipe, monkeypatch):
    # With several layers they differ: only the published steps share the viewpoints among them.
    published = ready(recipe, layers="pool2")
    monkeypatch.setattr(Adaptation, "run_as_published", Adaptation.run_with_additions)
    add = Adaptation._add_backgrounds  # The additions give this step a generator of its own.
    monkeypatch.setattr(Adaptation, "_add_backgrounds", lambda self, _: add(self, self.rng))
    assert_same_weights(ready(recipe, layers="pool2"), published, atol=0)


@pytest.mark.filterwarnings("ignore:Adapting leaves out")
def test_the_cache_holds_only_the_features_that_are_used(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(examples, "MAX_IMAGES_PER_CLASS", 2)
    small_net().adapt(IMAGES, LABELS, cache_features=tmp_path / "adapt", verbose=0)
    for epochs in (0, 1):
        path = tmp_path / f"fit_{epochs}"
        small_net().fit(IMAGES, LABELS, epochs=epochs, cache_features=path, verbose=0)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes["adapt"] == sizes["fit_0"] < 0.7 * sizes["fit_1"]
    small_net().adapt(IMAGES, LABELS, cache_features=tmp_path / "adapt")
    assert "Took the features of 22 pictures" in capsys.readouterr().err  # With 16 backgrounds.


def test_a_label_row_of_zeros_trains_no_class_s_mixtures():
    model = ready()
    model.compute_loss(None, tf.zeros((2, 3)), model({"images": UNSEEN[:2]}))
    logs = {tracker.name: float(tracker.result()) for tracker in model.loss_trackers}
    assert logs["classification_loss"] == logs["mixture_loss"] == 0 < logs["vmf_loss"]
