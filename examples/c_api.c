/* Batch norm and ReLU on four values, forward and backward. docs/c-api.md says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "fused_bn.h"

static void check(fbn_status status) {
  if (status == FBN_OK) return;
  fprintf(stderr, "%s\n", fbn_last_error());
  exit(1);
}

int main(void) {
  const int64_t dims[] = {4, 1};
  const float x[] = {1, 2, 3, 4}, dy[] = {0, 0, 0, 1};
  float y[4], dx[4], mean, inv_variance;

  fbn_problem problem = FBN_PROBLEM_INIT;
  problem.activation = FBN_ACTIVATION_RELU;
  check(fbn_set_shape(&problem, 2, dims, FBN_CHANNELS_LAST, FBN_MODE_SPATIAL, NULL));

  size_t forward_bytes, backward_bytes, reserve_bytes;
  check(fbn_query_sizes(&problem, NULL, &forward_bytes, &backward_bytes, &reserve_bytes));
  fbn_execution on = FBN_EXECUTION_INIT;
  on.workspace_bytes = forward_bytes > backward_bytes ? forward_bytes : backward_bytes;
  on.workspace = malloc(on.workspace_bytes);

  fbn_forward_args forward = FBN_FORWARD_ARGS_INIT;
  forward.x = x;
  forward.y = y;
  forward.saved_mean = &mean;
  forward.saved_inv_variance = &inv_variance;
  forward.reserve = malloc(reserve_bytes);
  forward.reserve_bytes = reserve_bytes;
  check(fbn_forward(&problem, &forward, &on));

  fbn_backward_args backward = FBN_BACKWARD_ARGS_INIT;
  backward.dy = dy;
  backward.x = x;
  backward.saved_mean = &mean;
  backward.saved_inv_variance = &inv_variance;
  backward.reserve = forward.reserve;
  backward.reserve_bytes = reserve_bytes;
  backward.dx = dx;
  check(fbn_backward(&problem, &backward, &on));

  for (int i = 0; i < 4; ++i) printf("y %.4f dx %.4f\n", y[i], dx[i]);
  free(forward.reserve);
  free(on.workspace);
  return 0;
}
