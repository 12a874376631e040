"""The stages of the report, and what each prints."""

import contextlib
import logging.handlers
import re
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_fused_bn._keras import IS_LEGACY, trials
from tf_fused_bn._report import agreement, comparison
from tf_fused_bn._report.comparison import Figures
from tf_fused_bn._report.data import Batch
from tf_fused_bn._report.failure import Failure, gist
from tf_fused_bn._report.variant import LEAN, PLAIN, STOCK, UNLOOPED, Variant, has_own_loss
from tf_fused_bn._trace.report import LOG


def _say(text: str) -> None:
    print(text, flush=True)


@contextlib.contextmanager
def logged() -> Iterator[list[str]]:
    """On leaving, the list has what `enable` logged, once for a function that was traced twice."""
    handler, messages = logging.handlers.BufferingHandler(sys.maxsize), list[str]()
    level, propagates = LOG.level, LOG.propagate
    LOG.addHandler(handler)
    LOG.setLevel(logging.INFO)
    LOG.propagate = False
    try:
        yield messages
    finally:
        LOG.removeHandler(handler)
        LOG.setLevel(level)
        LOG.propagate = propagates
        texts = [record.getMessage() for record in handler.buffer]
        messages += {
            text.partition("\n")[0].partition(": ")[2] or text: text for text in texts
        }.values()


@contextlib.contextmanager
def _attempt(name: str, doing: str, variants: dict[str, Variant]) -> Iterator[None]:
    """A variant that does not fit in memory drops out."""
    _say(f"{doing} with {name}...")
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        _say(f"With {name}, the step runs out of memory.")
        variants.pop(name, None)
    except (ValueError, TypeError, NotImplementedError, tf.errors.OpError) as error:
        raise Failure(f"With {name}, the model does not train: {gist(error)}") from error


def _has_fused_norms(log: list[str]) -> bool:
    """Prints the log, and why there is nothing to measure if that is so."""
    for message in log:
        _say(message)
    counts = re.findall(r"fused (\d+) of \d+ norms", "\n".join(log))
    if not counts:
        _say("This model has no batch or group norm within reach, so there is nothing to gain.")
    elif not any(map(int, counts)):
        _say("All of this model's norms stay stock, so enable() changes nothing in it.")
    return any(map(int, counts))


def _check(variants: dict[str, Variant]) -> bool | None:
    """None if nothing could be compared."""
    if STOCK not in variants:
        _say("Without stock's results there is nothing to compare ours with: try a smaller batch.")
        return None
    _say("Comparing the results, weight by weight...")
    try:
        yardstick = agreement.Yardstick(variants[STOCK])
    except (ValueError, TypeError, NotImplementedError, tf.errors.OpError) as error:
        _say(f"Nothing could be compared, since calling the model by itself fails: {gist(error)}")
        return None
    verdicts = []
    for name in [name for name in variants if name != STOCK]:
        with _attempt(name, "Checking", variants):
            verdicts += (own := yardstick.judge(variants[name].results()))
            _say(f"{name} against stock: {'; '.join(map(str, own))}.")
    if not all(verdict.agrees for verdict in verdicts):
        return False
    if all(verdict.obstacle for verdict in verdicts):
        _say("Nothing could be compared.")
        return None
    return True


def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def run(model: Any, batch: Batch, jit_compile: bool | None, steps: int) -> Figures:
    variants, snapshot = dict[str, Variant](), trials.Snapshot(model)
    for name in (PLAIN, LEAN, STOCK):
        with _attempt(name, "Compiling fit", variants):
            variants[name] = Variant(name, model, batch, jit_compile, snapshot)
            with logged() as log:
                variants[name].seconds_per_step(1)
            if name == PLAIN and not _has_fused_norms(log):
                return Figures()
            for message in log if name == LEAN else ():
                if "recompute" in message:
                    _say(message)
    variants = {name: variants[name] for name in (STOCK, PLAIN, LEAN) if name in variants}
    if not variants:
        raise Failure(f"The batch size is {batch.size}, and no step fits in memory: lower it.")
    with logged():
        agrees = _check(variants)

    ours, is_on_gpu = [*variants.values()][-1], _has_gpu()
    if is_on_gpu and PLAIN in variants and not IS_LEGACY:
        variants[UNLOOPED] = variants[PLAIN].in_keras_loop()
    with logged():
        measured = comparison.measure(variants, steps, _say)
    _say(
        f"\nmodel.fit on the {'GPU' if is_on_gpu else 'CPU'}, {'under' if ours.compiles else 'without'} "
        f"XLA, in {ours.policy}, at batch {batch.size}, with "
        f"{'its own loss' if has_own_loss(model, batch) else 'a stand-in loss'}:"
    )
    _say("\n".join(comparison.table(measured)))
    if agrees is False:
        _say(
            "The results differ from stock's. FUSED_BN_SKIP helps to find the cause: see the guide."
        )
    else:
        _say(f"What would help most: {comparison.advice(measured, ours.policy, is_on_gpu)}")
    return comparison.figures(measured, agrees)
