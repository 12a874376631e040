"""The names of our ops, as cc/tf/op_defs.cc defines them."""

FORWARD = "FusedBatchNormEx"
BACKWARD = "FusedBatchNormGradEx"
# The four phases of synchronized training. GRADIENT_SUMS also serves given statistics.
MOMENTS = "FusedBatchNormExMoments"
NORMALIZE = "FusedBatchNormExNormalize"
GRADIENT_SUMS = "FusedBatchNormExGradientSums"
INPUT_GRADIENT = "FusedBatchNormExInputGradient"
REPLAY = "FusedBatchNormExReplay"  # Training's y again, from x and the saved statistics.
# With an activation before the norm, or a skip past the pool.
BLOCK = "FusedBatchNormExBlock"
BLOCK_GRADIENT = "FusedBatchNormExBlockGrad"
# See gating.py.
SQUEEZE = "FusedBatchNormExSqueeze"
EXCITE = "FusedBatchNormExExcite"
EXCITE_GRADIENT = "FusedBatchNormExExciteGrad"
SQUEEZE_GRADIENT = "FusedBatchNormExSqueezeGrad"
TO_INV_VARIANCE = "VarianceToInvVariance"
TO_VARIANCE = "InvVarianceToVariance"

# What a layer or a function adds to a graph, and the pass starts from.
NORMS = (FORWARD, NORMALIZE)
GATING = (SQUEEZE, EXCITE, EXCITE_GRADIENT, SQUEEZE_GRADIENT)
GIVE_Y = (*NORMS, BLOCK, EXCITE)
GIVE_DX = (BACKWARD, INPUT_GRADIENT, BLOCK_GRADIENT, SQUEEZE_GRADIENT)
GRADIENTS = (*GIVE_DX, GRADIENT_SUMS, EXCITE_GRADIENT)
BATCH_NORMS = (*GIVE_Y, *GRADIENTS, MOMENTS, REPLAY, SQUEEZE)
