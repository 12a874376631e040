"""Trains in two processes on loopback, with batch statistics taken over both.

On a cluster, set TF_CONFIG on each machine and run this once on each.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from absl import app, flags

import tf_fused_bn
from examples import digits

_STEPS = flags.DEFINE_integer("steps", 100, "Of training.", 1)
_COMPILES = flags.DEFINE_bool(
    "jit_compile", False, "Uses `fit` under XLA instead, where each worker has its own statistics."
)
_BATCH = 32  # Of both workers together.


def _work() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    tf_fused_bn.enable()
    train, test = digits.load()
    batches = tf.data.Dataset.from_tensor_slices(train).repeat().batch(_BATCH).take(_STEPS.value)
    with strategy.scope():
        model = digits.classifier(digits.backbone(synchronized=not _COMPILES.value))
        optimizer = tf.keras.optimizers.Adam(
            tf.keras.optimizers.schedules.CosineDecay(3e-3, _STEPS.value)
        )
        optimizer.build(model.trainable_weights)
    (_fit if _COMPILES.value else _loop)(strategy, model, optimizer, batches)
    accuracy = (model(test[0]).numpy().argmax(1) == test[1]).mean()
    print(f"Worker {strategy.cluster_resolver.task_id}: accuracy {accuracy:.3f}")


def _fit(strategy: Any, model: Any, optimizer: Any, batches: Any) -> None:
    with strategy.scope():
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, jit_compile=True)
    model.fit(batches, verbose=0)


def _loop(strategy: Any, model: Any, optimizer: Any, batches: Any) -> None:
    def step(images: Any, labels: Any) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels, model(images, training=True)
            )
            loss = tf.reduce_sum(losses) / _BATCH
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in strategy.experimental_distribute_dataset(batches):
        run(batch)


def main(_: Sequence[str]) -> int:
    if "TF_CONFIG" in os.environ:
        _work()
        return 0
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    workers = []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "examples.two_workers", *sys.argv[1:]]
        workers.append(subprocess.Popen(command, env=environment))
    return max([abs(worker.wait()) for worker in workers])


if __name__ == "__main__":
    app.run(main)
