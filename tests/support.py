"""The float64 reference in plain TensorFlow ops, and helpers around it."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_fused_bn
from tf_fused_bn._ops import operands
from tools import locate

ROOT = Path(__file__).parent.parent
# CI leaves out some repeats of the slow tests.
IS_BRIEF = bool(os.environ.get("FUSED_BN_TEST_BRIEF"))
unless_brief = pytest.mark.skipif(IS_BRIEF, reason="FUSED_BN_TEST_BRIEF is set")
DTYPES = ["float16", "bfloat16", "float32", "float64"]
# In the 2-norm. For 16 bits, one rounding of the result.
TOLERANCE = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 1e-5, "float64": 1e-12}
ACTIVATIONS = {
    None: tf.identity,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "leaky_relu": lambda v: tf.maximum(v, 0.2 * v),
    "silu": lambda v: v * tf.sigmoid(v),
    "hard_silu": lambda v: v * tf.clip_by_value(v / 6 + 0.5, 0, 1),
    "gelu": lambda v: v * (1 + tf.math.erf(v * 0.5**0.5)) / 2,
    "gelu_tanh": lambda v: v * (1 + tf.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3))) / 2,
    "mish": lambda v: v * tf.tanh(tf.nn.softplus(v)),
    "elu": lambda v: tf.where(v > 0, v, tf.math.expm1(tf.minimum(v, 0))),
}
_NOISE_OVER_TOLERANCE = 0.02  # In float32, that leaves some 30 roundings of the largest gradient.
KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "hard_silu": [-3, 3]}


def wide(tensor):
    return np.asarray(tf.cast(tensor, tf.float64))


def assert_close(actual, wanted, tolerance, size=0.0, name=""):
    """In the 2-norm, relative to `wanted`, or to `size` where it may cancel to less."""
    actual, wanted = wide(actual), wide(wanted)
    assert actual.shape == wanted.shape, name
    error, allowed = np.linalg.norm(actual - wanted), tolerance * max(np.linalg.norm(wanted), size)
    assert error <= allowed, f"{name} errs by {error:.3g}; {allowed:.3g} is allowed"


def assert_each_close(actual, wanted, tolerance):
    """Gradients, each relative to itself, or a wrong bias would not show beside a kernel.

    One whose terms cancel is only their rounding, which goes with the size of the others.
    """
    largest = max(np.linalg.norm(wide(gradient)) for gradient in wanted)
    floor = largest * _NOISE_OVER_TOLERANCE
    for index, (a, b) in enumerate(zip(actual, wanted, strict=True)):
        assert_close(a, b, tolerance, floor, f"gradient {index}")


def reference(
    x,
    scale=None,
    offset=None,
    mean=None,
    variance=None,
    side_input=None,
    *,
    axis=-1,
    is_training=True,
    activation=None,
    epsilon=1e-3,
    add_after_activation=False,
):
    """y, and the statistics that it used."""
    axes = [a % x.shape.rank for a in np.ravel(axis)]
    others = [a for a in range(x.shape.rank) if a not in axes]

    def spread(vector):
        return tf.reshape(vector, [x.shape[a] if a in axes else 1 for a in range(x.shape.rank)])

    if is_training:
        mean = tf.reduce_mean(x, others)
        variance = tf.reduce_mean(tf.square(x - spread(mean)), others)
    y = (x - spread(mean)) / tf.sqrt(spread(variance) + epsilon)
    y = y if scale is None else y * spread(scale)
    y = y if offset is None else y + spread(offset)
    side = 0 if side_input is None else side_input
    if add_after_activation:
        return ACTIVATIONS[activation](y) + side, mean, variance
    return ACTIVATIONS[activation](y + side), mean, variance


def random_inputs(shape, axis=-1, dtype="float32", add=False, seed=0):
    rng = np.random.default_rng(seed)
    vector = [shape[a] for a in sorted(a % len(shape) for a in np.ravel(axis))]
    real = "float64" if dtype == "float64" else "float32"
    inputs = {
        "x": tf.cast(rng.normal(1, 2, shape), dtype),
        "scale": tf.cast(rng.uniform(0.5, 3, vector), real),
        "offset": tf.cast(rng.normal(size=vector), real),
        "mean": tf.cast(rng.normal(1, 1, vector), real),
        "variance": tf.cast(rng.uniform(1, 5, vector), real),
    }
    if add:
        inputs["side_input"] = tf.cast(rng.normal(size=shape), dtype)
    return inputs


def with_gradients(function):
    def run(inputs, dy):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = function(inputs)
        return results, tape.gradient(results[0], inputs, dy)

    return run


RUNNERS = {
    "eager": lambda function: function,
    "graph": lambda function: tf.function(function, autograph=False),
    "xla": lambda function: tf.function(function, autograph=False, jit_compile=True),
}


def check_against_reference(inputs, runner="eager", **options):
    """Values, running statistics and every gradient."""
    dtype, real = inputs["x"].dtype.name, inputs["mean"].dtype.name
    exact = {name: tf.cast(value, tf.float64) for name, value in inputs.items()}
    dy = np.random.default_rng(1).normal(0.25, 1, inputs["x"].shape)
    added = {
        k: v
        for k, v in exact.items()
        if k != "side_input" or not options.get("add_after_activation")
    }
    before = wide(reference(**added, **{**options, "activation": None})[0])
    for kink in KINKS.get(options.get("activation"), []):  # Rounding may pick either side.
        dy *= abs(before - kink) > 1e-4
    dy = tf.cast(dy, dtype)

    def ours(given):
        given = {"scale": None, "offset": None, **given}
        return tf_fused_bn.fused_batch_norm(**given, **options, exponential_avg_factor=0.25)

    (y, *running), gradients = RUNNERS[runner](with_gradients(ours))(inputs, dy)
    (wanted_y, mean, variance), wanted = with_gradients(
        lambda given: reference(**given, **options)
    )(exact, tf.cast(dy, tf.float64))
    assert y.dtype == dtype
    # An activation can leave far less than the terms whose rounding it passes on.
    assert_close(y, wanted_y, TOLERANCE[dtype], 0.1 * np.linalg.norm(before), "y")
    gain = wide(exact.get("scale", 1.0) / tf.sqrt(variance + options.get("epsilon", 1e-3)))
    size = np.linalg.norm(wide(dy))
    for name, gradient in gradients.items():
        if wanted[name] is None:
            assert gradient is None, name
            continue
        terms = size * np.sqrt(np.mean(gain**2)) if name in ("x", "mean", "variance") else size
        assert_close(gradient, wanted[name], TOLERANCE[gradient.dtype.name], terms, name)
    if options.get("is_training", True):
        count = y.shape.num_elements() // mean.shape.num_elements()
        mean = 0.75 * exact["mean"] + 0.25 * mean
        variance = 0.75 * exact["variance"] + 0.25 * variance * (count / max(count - 1, 1))
    assert_close(running[0], mean, TOLERANCE[real], 1, "running mean")
    assert_close(running[1], variance, TOLERANCE[real], name="running variance")


def live_ops(graph):
    """The ops that a traced function runs, those of its inner functions included."""
    found, waiting = {}, [*(t.op for t in graph.outputs), *graph.control_outputs]
    while waiting:
        op = waiting.pop()
        if op not in found:
            found[op] = None
            waiting += [*(t.op for t in op.inputs), *op.control_inputs]
    called = [a.func.name for op in found for a in op.node_def.attr.values() if a.func.name]
    inner = [graph._get_function(name).graph for name in called]
    return [*found, *(op for g in inner for op in live_ops(g))]


def nodes(graph_def):
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def fusions(graph):
    """What each of our forward ops in it does, such as "add+relu"."""
    found = []
    for op in live_ops(graph):
        if operands.gives_y(op):
            activation = op.get_attr("activation").decode()
            words = [] if activation == "none" else [activation]
            if op.get_attr("num_side_inputs"):
                words.insert(len(words) if op.get_attr("add_after_activation") else 0, "add")
            if op.get_attr("pool_window"):
                words.append("pool")
            steps = operands.steps(op)
            words += ["gate"] * ("excite" in steps) + ["skip"] * ("skip" in steps)
            if before := operands.input_attributes(op):
                words = [before["input_activation"], "norm", *words]
            if "groups" in steps:
                words = [*["shift"] * ("shift" in steps), "groups", *words]
            found.append("+".join(words) or "norm")
    return sorted(found)


def run_python(code, *arguments, **environment):
    """In a new process. Returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def path_starting_with(folder):
    """A PYTHONPATH that also finds all that this process does."""
    return os.pathsep.join([str(folder), *sys.path])


def pip_installed(requirement):
    """A folder that holds this package alone."""
    folder = locate.cache_directory() / requirement.replace("==", "-")
    if not folder.exists():
        staging = folder.with_name(f"{folder.name}.{os.getpid()}")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]
        subprocess.run([*pip, f"--target={staging}", requirement], check=True)
        shutil.rmtree(staging) if folder.exists() else staging.rename(folder)
    return folder


def run_module(*arguments, status=0, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def numbers_after(pattern, text):
    return [float(found) for found in re.findall(pattern + r" +([0-9.]+)", text)]
