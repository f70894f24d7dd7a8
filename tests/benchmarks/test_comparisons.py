"""What the experiments in `benchmarks/` rest on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.linear_probe import best_choice
from benchmarks.papers import training
from tests.helpers import small_classifier, stripes


@pytest.mark.parametrize(("ideal", "weakest_tried"), [(0.03, 0.001), (0.001, 3e-4), (1e-4, 3e-5)])
def test_a_baseline_tries_weaker_penalties_while_they_help(ideal, weakest_tried):
    tried = []

    def merit(choice):
        columns, penalty = choice
        tried.append(penalty)
        return len(columns) - abs(np.log(penalty / ideal))

    assert best_choice(merit, [(0,), (0, 1)]) == (((0, 1), ideal), 2)
    assert min(tried) == weakest_tried


def test_an_interrupted_run_resumes_and_picks_its_epoch_on_validation(tmp_path):
    def run(folder, validation_scores):
        keras.utils.set_random_seed(0)
        model = small_classifier()
        model.compile("adam", "sparse_categorical_crossentropy")
        batches = tf.data.Dataset.from_tensors(stripes(2))
        return training.train_and_measure(
            folder,
            model,
            batches,
            4,
            lambda: validation_scores.pop(0),
            lambda _: model.get_weights()[-1].tolist(),
        )

    whole = run(tmp_path / "whole", [0.1, 0.9, 0.5, 0.2])
    with pytest.raises(IndexError):
        run(tmp_path / "broken", [0.1, 0.9])
    assert run(tmp_path / "broken", [0.5, 0.2]) == whole
    assert whole["best_epoch"] == 2
    assert whole["best"] != whole["last"]
