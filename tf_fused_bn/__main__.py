"""Says what this installation has and tests it, or measures what `fuse` does for a model.

python -m tf_fused_bn
python -m tf_fused_bn model.keras [--batch_size=32] [--steps=10]
"""

import sys
from collections.abc import Sequence

from absl import app, flags

from tf_fused_bn._cli import model_report, self_test

_BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Of the measured training step.", 1)
_STEPS = flags.DEFINE_integer("steps", 10, "How many steps to time.", 1)


def _main(argv: Sequence[str]) -> int:
    if len(argv) > 2:
        raise app.UsageError(f"Got {len(argv) - 1} files: give one model, or none.", exitcode=2)
    if len(argv) == 1:
        self_test.describe()
        return 0 if self_test.run() else 1
    try:
        model_report.report(argv[1], _BATCH_SIZE.value, _STEPS.value)
    except model_report.Failure as failure:
        print(failure, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    app.run(_main)
