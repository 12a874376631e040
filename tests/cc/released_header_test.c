/* A program compiled against version 1 of the header, which is never to be edited. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/stored/c_api_1/fused_bn.h"

/* What follows a struct is garbage, which must be neither read nor written. */
static void* in_garbage(const void* value, size_t bytes) {
  static double memory[4][64];
  static int used;
  memset(memory[used], 0x7f, sizeof(memory[used]));
  return memcpy(memory[used++], value, bytes);
}

int main(void) {
  const int64_t dims[] = {4, 1};
  const float x[] = {1, 2, 3, 4}, side[] = {0, 0, -1, 1}, dy[] = {0, 0, 0, 1};
  const float wanted_y[] = {0, 0, 0, 2.3411F}, wanted_dx[] = {0.1785F, -0.0895F, -0.3575F, 0.2685F};
  float y[4], dx[4];
  static double workspace[1024], reserve[2];

  const fbn_problem problem = FBN_PROBLEM_INIT;
  const fbn_forward_args forward = FBN_FORWARD_ARGS_INIT;
  const fbn_backward_args backward = FBN_BACKWARD_ARGS_INIT;
  const fbn_execution execution = FBN_EXECUTION_INIT;
  fbn_problem* p = in_garbage(&problem, sizeof(problem));
  fbn_forward_args* f = in_garbage(&forward, sizeof(forward));
  fbn_backward_args* b = in_garbage(&backward, sizeof(backward));
  fbn_execution* on = in_garbage(&execution, sizeof(execution));

  p->activation = FBN_ACTIVATION_RELU, p->has_side_input = 1;
  on->workspace = workspace, on->workspace_bytes = sizeof(workspace);
  f->x = x, f->side_input = side, f->y = y, f->reserve = reserve;
  b->x = x, b->dy = dy, b->dx = dx, b->reserve = reserve;
  if (fbn_set_shape(p, 2, dims, FBN_CHANNELS_LAST, FBN_MODE_SPATIAL, NULL) ||
      fbn_query_sizes(p, NULL, NULL, NULL, &f->reserve_bytes) ||
      fbn_query_sizes(p, NULL, NULL, NULL, &b->reserve_bytes) || fbn_forward(p, f, on) ||
      fbn_backward(p, b, on)) {
    puts(fbn_last_error());
    return 1;
  }
  int wrong = fbn_api_version() < FBN_API_VERSION || *(char*)(p + 1) != 0x7f;
  for (int i = 0; i < 4; ++i) {
    printf("y %.4f dx %.4f\n", y[i], dx[i]);
    wrong |= !(fabsf(y[i] - wanted_y[i]) < 1e-4F && fabsf(dx[i] - wanted_dx[i]) < 1e-4F);
  }
  return wrong;
}
