"""Trains a residual network on MNIST as it is, then under enable(), and exports it."""

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags, logging
from matplotlib.figure import Figure

import tf_fused_bn
from examples import digits

_EPOCHS = flags.DEFINE_integer("epochs", 4, "Of each run.", 1)
_OUTPUT = flags.DEFINE_string("output", "out", "The folder for the plot and the SavedModel.")
_BATCH = 50


class Recorder(tf.keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._start = self._total = 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        total = float(logs["loss"]) * (batch + 1)  # Keras reports the epoch's average so far.
        self.seconds.append(time.perf_counter() - self._start)
        self.losses.append(total - self._total if batch else total)
        self._total = total


def _train(name: str, train: digits.Split) -> tuple[Any, Recorder]:
    print(f"\nTraining ({name})")
    tf.keras.utils.set_random_seed(0)
    model = digits.classifier(digits.backbone())
    if name == "enabled":
        tf_fused_bn.enable()
    digits.compile_for(model, _EPOCHS.value * len(train[1]) // _BATCH)
    recorder = Recorder()
    progress = 1 if sys.stdout.isatty() else 2
    model.fit(*train, _BATCH, _EPOCHS.value, progress, [recorder])
    return model, recorder


def _plot(losses: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    for name, curve in losses.items():
        axes.plot(curve, label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss", yscale="log")
    axes.legend()
    figure.savefig(path, dpi=120)


def main(_argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # TensorFlow logs each step of saving.
    output = Path(_OUTPUT.value)
    output.mkdir(parents=True, exist_ok=True)
    train, test = digits.load()
    runs = {name: _train(name, train) for name in ("stock", "enabled")}
    accuracies = {name: model.evaluate(*test, verbose=0)[1] for name, (model, _) in runs.items()}
    _plot({name: recorder.losses for name, (_, recorder) in runs.items()}, output / "loss.png")

    model, folder = runs["enabled"][0], str(output / "saved_model")
    model.export(folder, verbose=False)
    reloaded = tf.saved_model.load(folder)
    np.testing.assert_allclose(reloaded.serve(test[0]), model(test[0]), atol=1e-2, rtol=1e-3)

    print(f"\n{'':8}{'accuracy':>10}{'step, ms':>10}")
    for name, (_, recorder) in runs.items():
        print(f"{name:8}{accuracies[name]:10.3f}{statistics.median(recorder.seconds) * 1e3:10.1f}")
    print(f"Loss curves: {output / 'loss.png'}")
    print(f"SavedModel: {folder}, in stock ops, which gives the same results after reloading")


if __name__ == "__main__":
    app.run(main)
