"""`report`: what `enable()` does for the user's own model, on the user's own machine.

data         finds the batch
variant      runs the model with stock, or under one setting of `enable`
agreement    compares the results
comparison   compares time and memory
stages       does those in order, and prints what they find
"""

import numbers
from typing import Any

from tf_fused_bn._keras import keras, trials
from tf_fused_bn._report import data, stages
from tf_fused_bn._report.comparison import Figures
from tf_fused_bn._rewrite import fusing


def report(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int = 32,
    *,
    jit_compile: bool | None = None,
    steps: int = 10,
) -> Figures:
    """Trains on one batch with and without `enable()`, and prints and returns what that gains.

    The weights, the optimizer, the metrics and the state of `enable()` stay as they were, also after
    an error or Ctrl-C.

    Args:
        model: A built tf.keras model. If it is compiled, its own optimizer is used, and with `x`
            its own loss and metrics.
        x: Whatever `fit` takes. Its first batch is used. None means random inputs.
        y: Likewise.
        batch_size: For arrays and for random inputs. A dataset has its own.
        jit_compile: In place of the model's own.
        steps: The least number of steps in each timed round.

    Example:
        figures = tf_fused_bn.report(model, images, labels, batch_size=64)
        print(figures.speedup)
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is {model!r}: give a tf.keras model.")
    fusing.check_model(model)
    for name, count in (("batch_size", batch_size), ("steps", steps)):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name} is {count!r}: it must be a whole number of at least 1.")
    if jit_compile not in (None, False, True):
        raise TypeError(f"jit_compile is {jit_compile!r}: it must be True, False or None.")
    batch = data.batch_for(model, x, y, batch_size)
    with trials.with_trial_optimizers(model):
        return stages.run(model, batch, jit_compile, steps)
