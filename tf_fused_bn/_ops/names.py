"""The names of our ops, as cc/tf/op_defs.cc defines them."""

FORWARD = "FusedBatchNormEx"
BACKWARD = "FusedBatchNormGradEx"
# The four phases of synchronized training. GRADIENT_SUMS also serves given statistics.
MOMENTS = "FusedBatchNormExMoments"
NORMALIZE = "FusedBatchNormExNormalize"
GRADIENT_SUMS = "FusedBatchNormExGradientSums"
INPUT_GRADIENT = "FusedBatchNormExInputGradient"
REPLAY = "FusedBatchNormExReplay"  # Training's y again, from x and the saved statistics.
BLOCK_GRADIENT = "FusedBatchNormExBlockGrad"  # Only stored graphs hold it.
# Private to the pass: see cc/tf/steps.h.
STEPS = "FusedBatchNormExSteps"
STEPS_GRADIENT = "FusedBatchNormExStepsGrad"
TO_INV_VARIANCE = "VarianceToInvVariance"
TO_VARIANCE = "InvVarianceToVariance"

# What a layer or a function adds to a graph, and the pass starts from.
NORMS = (FORWARD, NORMALIZE, STEPS)
GRADIENTS = (BACKWARD, GRADIENT_SUMS, INPUT_GRADIENT, BLOCK_GRADIENT, STEPS_GRADIENT)
BATCH_NORMS = (*NORMS, *GRADIENTS, MOMENTS, REPLAY)
CONVERSIONS = (TO_INV_VARIANCE, TO_VARIANCE)
