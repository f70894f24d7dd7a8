"""One training program, for one device, two logical devices, or one of two workers."""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import comp_keras as ck
from tests.helpers import small_cnn, small_net, stripes, two_object_scenes
from tests.quick_tracing import trace_quickly

# With batches of 8, the last one is uneven, or leaves a replica without any image.
COUNTS = (13, 9)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def normalizing_classifier():
    penalty = keras.regularizers.L2(0.01)
    top = [
        layers.BatchNormalization(
            synchronized=True, gamma_initializer=keras.initializers.Constant(3)
        ),
        layers.GlobalAveragePooling2D(),
        layers.Dense(3, kernel_regularizer=penalty),
    ]
    return small_cnn(top=top)


def train_net(strategy):
    images, labels = stripes(5)
    with strategy.scope():  # `fit` may stand inside the scope or, as below, outside it.
        model = small_net(occlusion_prior=0.1, learning_rate=1e-3, backbone_learning_rate=1e-4)
        for count in COUNTS:
            x, y, weights = images[:count], labels[:count], np.linspace(0.5, 2, count)
            history = model.fit(x, y, sample_weight=weights, validation_data=(x, y), **FIT)
    return model, history, model.predict(images, batch_size=8, verbose=0)


def train_taught(strategy):
    with strategy.scope():
        model = ck.teach_compositionality(normalizing_classifier(), preprocess="raw", seed=0)
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9))
    for count in COUNTS:
        x, y = two_object_scenes(count)
        history = model.fit(x, y, validation_data=(x, y), **FIT)
    history.history["without_masks"] = [model.evaluate(x["images"], y, batch_size=8, verbose=0)]
    return model, history, model.predict(x["images"], batch_size=8, verbose=0)


def train_with_backup(strategy, folder, own_folder, dies):
    def die_in_third_epoch(batch, logs):
        if dies and len(model.history.epoch) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with strategy.scope():
        model = small_net(
            "reference", layers="pool2", occlusion_prior=0.1, optimizer="sgd", learning_rate=1e-4
        )
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.ModelCheckpoint(own_folder / "checkpoint.keras"),
        keras.callbacks.CSVLogger(own_folder / "log.csv", append=True),
        keras.callbacks.LambdaCallback(on_train_batch_end=die_in_third_epoch),
    ]
    images, labels = stripes(4)
    history = model.fit(images, labels, epochs=4, callbacks=callbacks, **FIT)
    return model, history, model.predict(images, batch_size=8, verbose=0)


def record(path, model, history, predictions):
    logs = {f"log/{key}": values[-1] for key, values in history.history.items()}
    np.savez(path, *model.get_weights(), **logs, predictions=predictions, epochs=history.epoch)


def run(strategy, folder, name, resumed=False):
    own = folder / name
    own.mkdir(exist_ok=True)
    for train in () if resumed else (train_net, train_taught):
        keras.utils.set_random_seed(int(name == "worker1"))  # Must take the chief's weights.
        record(own / f"{train.__name__}.npz", *train(strategy))
    if not resumed and name != "single":
        with strategy.scope():
            model = small_net("quick", layers="pool2", seed=None, occluded_copies=40)
        model.adapt(*stripes(5), verbose=0)
        np.savez(
            own / "adapted.npz",
            *model.get_weights(),
            scores=model.predict(stripes(2, seed=1)[0], verbose=0),
        )
    dies = name == "worker1" and not resumed
    model, *results = train_with_backup(strategy, folder, own, dies)
    record(own / "train_with_backup.npz", model, *results)
    model.save(own / "final.keras")
    return model


def check_scopes_and_boolean_masks(strategy, folder):
    outside = small_cnn()
    with strategy.scope():
        try:
            ck.teach_compositionality(outside, num_classes=3)
        except ValueError as error:
            (folder / "refusal.txt").write_text(str(error))
        model = ck.teach_compositionality(small_cnn(), num_classes=3)
    images, labels = stripes(1)
    history = model.fit({"images": images, "masks": images[..., 0] > 20}, labels, verbose=0)
    (folder / "boolean.json").write_text(json.dumps(history.history))


def plain_keras_trains(strategy, rows):
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        model.compile("sgd", "mse")
    try:
        model.fit(np.ones((rows, 3)), np.ones(rows), verbose=0)
    except (ValueError, tf.errors.OpError):
        return False
    return True


if __name__ == "__main__":
    trace_quickly()
    folder, name = Path(sys.argv[1]), sys.argv[2]
    if name == "mirrored":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        ck.export(run(strategy, folder, name), folder / "exported")
        check_scopes_and_boolean_masks(strategy, folder)
        trains = {
            "even": plain_keras_trains(strategy, 4),
            "uneven": plain_keras_trains(strategy, 5),
        }
        (folder / "plain_keras.json").write_text(json.dumps(trains))
    else:
        run(tf.distribute.MultiWorkerMirroredStrategy(), folder, name, resumed=len(sys.argv) > 3)
