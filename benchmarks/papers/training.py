"""Training runs that resume, and that pick their epoch on validation data."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.runs import write_json


def start_run(bfloat16: bool) -> None:
    """Forget the last run's models, and choose the precision of the next one's layers."""
    keras.utils.clear_session()
    keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")


def train_and_measure(
    folder: Path,
    model: keras.Model,
    batches: tf.data.Dataset,
    epochs: int,
    validate: Callable[[], float],
    measure: Callable[[bool], dict[str, Any]],
) -> dict[str, Any]:
    """Train, then call `measure(False)` after the last epoch and `measure(True)` at the best.

    An interrupted run goes on from its last epoch. The result is kept in `result.json`, and the
    best weights of the plain network in `best.weights.h5`.
    """
    network, progress = getattr(model, "base_model", model), folder / "progress"
    progress.mkdir(parents=True, exist_ok=True)
    curve_path = progress / "curve.json"
    curve = json.loads(curve_path.read_text()) if curve_path.exists() else []
    # A copy without an optimizer keeps the file the same for every method.
    weights = keras.Model(network.inputs[0], network.outputs[0])

    def record(epoch: int, logs: Any) -> None:
        curve[epoch:] = [validate()]
        if np.argmax(curve) == epoch:
            weights.save_weights(progress / "best.weights.h5")
            (progress / "best.weights.h5").replace(folder / "best.weights.h5")
        write_json(curve_path, curve)

    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=record),
        keras.callbacks.BackupAndRestore(progress, double_checkpoint=True, delete_checkpoint=False),
    ]
    model.optimizer.build(model.trainable_variables)  # So that its state is restored too.
    model.fit(batches, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0)
    result = {"curve": curve, "best_epoch": int(np.argmax(curve)) + 1, "last": measure(False)}
    load_best(folder, network)
    result["best"] = measure(True)
    write_json(folder / "result.json", result)
    shutil.rmtree(progress)
    return result


def load_best(folder: Path, network: keras.Model) -> keras.Model:
    keras.Model(network.inputs[0], network.outputs[0]).load_weights(folder / "best.weights.h5")
    return network


def read_results(folder: Path) -> list[dict[str, Any]]:
    """Return the finished runs in the subfolders of a folder."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/result.json"))]


def spread(values: Sequence[float], factor: float = 100, digits: int = 1) -> str:
    """Format a mean, with the standard deviation if there are several values."""
    if not values:
        return ""
    text = f"{factor * np.mean(values):.{digits}f}"
    return f"{text} ± {factor * np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else text
