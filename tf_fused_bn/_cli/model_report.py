"""What `python -m tf_fused_bn model.keras` prints."""

import contextlib
import logging.handlers
import re
import sys
from collections.abc import Iterator

import tensorflow as tf

from tf_fused_bn._cli import agreement, comparison
from tf_fused_bn._cli.loading import Failure, Request, gist
from tf_fused_bn._cli.variant import LEAN, PLAIN, STOCK, UNLOOPED, Results, Variant
from tf_fused_bn._keras import IS_LEGACY
from tf_fused_bn._trace.report import LOG


def _say(text: str) -> None:
    print(text, flush=True)


@contextlib.contextmanager
def _logged() -> Iterator[list[str]]:
    """On leaving, the list has what `enable` logged."""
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
        messages += [record.getMessage() for record in handler.buffer]


@contextlib.contextmanager
def _attempt(name: str, doing: str, variants: dict[str, Variant]) -> Iterator[None]:
    """A variant that does not fit in memory drops out."""
    _say(f"{doing} with {name}...")
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        _say(f"With {name}, the step runs out of memory.")
        variants.pop(name, None)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise Failure(f"With {name}, the model does not train: {gist(error)}") from None


def _has_fused_norms(log: list[str]) -> bool:
    """Prints the log, and why there is nothing to measure if that is so."""
    for message in log:
        _say(message)
    counts = re.findall(r"fused (\d+) of \d+ norms", "\n".join(log))
    if not counts:
        _say("This model has no batch norm within reach, so enable() changes nothing in it.")
    elif not any(map(int, counts)):
        _say("All of this model's batch norms stay stock, so enable() changes nothing in it.")
    return any(map(int, counts))


def _check(results: dict[str, Results], variants: dict[str, Variant]) -> bool:
    if STOCK not in variants:
        _say("Without stock's results there is nothing to compare ours with: try a smaller batch.")
        return True
    yardstick, agrees = agreement.Yardstick(variants[STOCK]), True
    for name in (name for name in variants if name != STOCK):
        verdicts = yardstick.judge(results[name])
        _say(f"{name} against stock: {'; '.join(map(str, verdicts))}.")
        agrees &= all(verdict.agrees for verdict in verdicts)
    return agrees


def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def report(request: Request) -> bool:
    """Returns whether all results agree with stock's."""
    variants, results = dict[str, Variant](), dict[str, Results]()
    for name in (PLAIN, LEAN, STOCK):
        with _attempt(name, "Compiling one step", variants):
            variants[name] = Variant(name, request)
            with _logged() as log:
                results[name] = variants[name].results()
            if name == PLAIN and not _has_fused_norms(log):
                return True
            for message in (message for message in log if "recomputes" in message):
                _say(message)
    agrees = _check(results, variants)

    variants = {name: variants[name] for name in (STOCK, PLAIN, LEAN) if name in variants}
    for name in list(variants):
        with _attempt(name, "Compiling fit", variants):
            variants[name].seconds_per_step(1)
    if not variants:
        raise Failure(
            f"--batch_size is {request.batch_size}, and no step fits in memory: lower it."
        )
    _say("Timing...\n")
    first, is_on_gpu = next(iter(variants.values())), _has_gpu()
    if is_on_gpu and PLAIN in variants and not IS_LEGACY:
        variants[UNLOOPED] = variants[PLAIN].in_keras_loop()
    measured = comparison.measure(variants, request.steps)
    _say(
        f"model.fit on the {'GPU' if is_on_gpu else 'CPU'}, {'under' if first.compiles else 'without'} "
        f"XLA, in {first.policy}, at batch {request.batch_size}:"
    )
    _say("\n".join(comparison.table(measured)))
    if agrees:
        _say(f"What would help most: {comparison.advice(measured, first.policy, is_on_gpu)}")
    else:
        _say(
            "The results differ from stock's. FUSED_BN_SKIP helps to find the cause: see the guide."
        )
    return agrees
