"""Fine-tunes a frozen backbone: trained on the digits 0 to 4, it learns 5 to 9."""

from collections.abc import Sequence
from typing import Any

from absl import app, flags

import tf_fused_bn
from examples import digits

_EPOCHS = flags.DEFINE_integer("epochs", 3, "Of each stage.", 1)
_BATCH = 50


def _half(split: digits.Split, first: int) -> digits.Split:
    images, labels = split
    chosen = (first <= labels) & (labels < first + 5)
    return images[chosen], labels[chosen] - first


def main(_: Sequence[str]) -> None:
    tf_fused_bn.enable()
    train, test = digits.load()

    def stage(name: str, model: Any, first: int, rate: float) -> None:
        images, labels = _half(train, first)
        digits.compile_for(model, _EPOCHS.value * len(labels) // _BATCH, rate)
        model.fit(images, labels, _BATCH, _EPOCHS.value, verbose=0)
        print(f"{name}: accuracy {model.evaluate(*_half(test, first), verbose=0)[1]:.3f}")

    backbone = digits.backbone()
    stage("Pretrained", digits.classifier(backbone, 5), 0, 3e-3)

    backbone.trainable = False
    model = digits.classifier(backbone, 5)
    stage("New head on the frozen backbone", model, 5, 3e-2)

    backbone.trainable = True
    stage("Unfrozen", model, 5, 1e-3)


if __name__ == "__main__":
    app.run(main)
