"""Says what this installation has and tests it, or measures what `enable()` does for a model.

python -m tf_fused_bn
python -m tf_fused_bn model.keras [--batch_size=32] [--policy=mixed_float16]
                                  [--input_shape=224,224,3] [--import=my.layers] [--allow_code]

It exits with 1 if a test fails, or if the model's results differ from stock's.
"""

import sys
from collections.abc import Sequence

from absl import app, flags, logging

from tf_fused_bn._cli import loading, self_test
from tf_fused_bn._report import report
from tf_fused_bn._report.failure import Failure

_BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Of the measured training step.", 1)
_STEPS = flags.DEFINE_integer("steps", 10, "The least number of steps in each timed round.", 1)
_POLICY = flags.DEFINE_enum("policy", None, loading.POLICIES, "In place of the model's own.")
_SHAPES = flags.DEFINE_multi_string(
    "input_shape", [], "Of one sample, where the model leaves it open. Give one for each input."
)
_MODULES = flags.DEFINE_multi_string(
    "import", [], "A module that defines the model's custom layers. May be repeated."
)
_ALLOWS_CODE = flags.DEFINE_bool("allow_code", False, "Runs code in the file, such as a Lambda's.")


def _main(argv: Sequence[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    if len(argv) > 2:
        raise app.UsageError(f"Got {len(argv) - 1} files: give one model, or none.", exitcode=2)
    if len(argv) == 1:
        self_test.describe()
        return 0 if self_test.run() else 1
    try:
        shapes = [loading.parse_shape(text) for text in _SHAPES.value]
        settings = _BATCH_SIZE.value, shapes, _MODULES.value, _POLICY.value, _ALLOWS_CODE.value
        model, x = loading.load(loading.Request(argv[1], *settings))
        compiles = loading.saved_jit_compile(argv[1])
        found = report(model, x, None, _BATCH_SIZE.value, jit_compile=compiles, steps=_STEPS.value)
        return int(found.agrees is False)
    except Failure as failure:
        print(failure, file=sys.stderr)
        return 1


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv[1:]):  # absl would exit with 1.
        print(__doc__, flags.FLAGS.main_module_help(), sep="")
    else:
        app.run(_main)
