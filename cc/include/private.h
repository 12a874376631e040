// What libfused_bn.so exports for this project's own callers. It may change.
// benchbn reads it with cffi, so it is C, but for references.
#pragma once

#include "cc/include/fused_bn.h"

typedef struct fbn_private_traits {
  // Has our arithmetic and the reserve of reserve.h, whose sizes follow from the problem alone.
  // Takes every problem, and runs the phases of synchronized training.
  bool is_native;
  bool runs_under_xla;
  bool writes_in_place;  // At no cost.
  bool gates_relu_by_y;  // In training.
} fbn_private_traits;

// What backward reads besides dy, x and the vectors.
typedef struct fbn_private_needs {
  bool side_input;
  bool y;
  bool mask;        // The ReLU mask of reserve.h.
  bool y_suffices;  // For dx and dz, in place of x and the side input.
} fbn_private_needs;

// TensorFlow's own pooling differs by where it runs.
enum fbn_private_nan_rule {
  FBN_PRIVATE_NAN_IS_LOWEST,  // The lowest finite value, which a window's maximum starts from.
  FBN_PRIVATE_NAN_IS_MINUS_INFINITY,
  FBN_PRIVATE_NAN_WINS
};

// Max pooling with stride 2 after the activation, with no side input. y and dy then
// have the pooled size. Of equal values, the first in a window wins.
typedef struct fbn_private_pooling {
  int32_t height;  // Of x. Each is from 1 to 2^29.
  int32_t width;
  int32_t pooled_height;
  int32_t pooled_width;
  int32_t window;  // 2 or 3, or 0 for no pooling.
  int32_t top;     // The padding before the first row and the first column.
  int32_t left;
  int32_t pads_with_zeros;  // Or else padding takes no part.
  int32_t nan_rule;
  int32_t channels_first;  // Then `inner` is height * width. Otherwise `outer` is a multiple of it.
} fbn_private_pooling;

// A group norm, in training. `outer` is cut into `samples` runs, and the channels into `groups`.
// Parameters belong to a channel, and statistics to a sample and a group. The saved ones are
// [samples, channels], each mean less its shift, and there are no running ones.
typedef struct fbn_private_grouping {
  int64_t groups;  // 0 for a batch norm.
  int64_t samples;
} fbn_private_grouping;

// What enable() adds to a problem, which the caller has checked. All zeros add nothing.
typedef struct fbn_private_neighbours {
  fbn_private_pooling pooling;
  int32_t keeps_unpooled;  // With pooling: there is a second result, and a second gradient.
  // Unless it is none, input_activation(x + input_bias) is normalized, and `activation` is none.
  int32_t input_activation;
  double input_negative_slope;
  // Gives each element a sample index, by cutting `outer` into this many runs. Either `inner` is 1,
  // or a run is. It goes with no other neighbour, and no side input.
  int64_t samples;
  fbn_private_grouping grouping;  // It goes with no other neighbour.
} fbn_private_neighbours;

// Their buffers. Below, `a` is what the call would give without neighbours.
typedef struct fbn_private_buffers {
  void* unpooled;  // Like x: a. All after these two have the parameters' type.
  void* dunpooled;
  void* input_bias;  // [channels]. It and its gradient may be null.
  void* dbias;
  void* means;  // [samples, channels]: the mean of a.
  void* dmeans;
  void* gate;  // [samples, channels]: y = a * gate.
  void* dgate;
  // [samples, 2, channels]: each sample's share of backward's sums, for a dmeans or a gate of 1.
  void* mean_sums;
  void* gate_sums;
  // [channels], in training: x + cancelled_bias is normalized. The saved mean is still that of x.
  void* cancelled_bias;
  void* dcancelled_bias;
  void* shift;  // [samples, channels], with groups: x + shift is normalized. Both may be null.
  void* dshift;
} fbn_private_buffers;

extern "C" {

// These take the names of names.h, and need no device. For any other name, all is false.
FBN_EXPORT fbn_private_traits fbn_private_traits_of(const char* backend);
FBN_EXPORT fbn_private_needs fbn_private_backward_needs(const char* backend, const char* activation,
                                                        bool training, bool has_side_input,
                                                        bool add_after_activation, bool pools);

// Whether the GPU's driver is new enough to compile this build's PTX.
FBN_EXPORT int32_t fbn_private_driver_takes_ptx(void);

// As the public functions, with neighbours. Nothing can then be blended or in place, and with
// pooling, backward needs the reserve in inference too.
FBN_EXPORT fbn_status fbn_private_query_sizes(const fbn_problem* problem,
                                              const fbn_private_neighbours& neighbours,
                                              fbn_context* context, size_t* forward_workspace,
                                              size_t* backward_workspace, size_t* reserve);
FBN_EXPORT fbn_status fbn_private_gradient_sums(const fbn_problem* problem,
                                                const fbn_private_neighbours& neighbours,
                                                const fbn_backward_args* args,
                                                const fbn_private_buffers& buffers, double* sums,
                                                const fbn_execution* execution);

typedef fbn_status fbn_private_forward_call(const fbn_problem* problem,
                                            const fbn_private_neighbours& neighbours,
                                            const fbn_forward_args* args,
                                            const fbn_private_buffers& buffers,
                                            const fbn_execution* execution);
typedef fbn_status fbn_private_backward_call(const fbn_problem* problem,
                                             const fbn_private_neighbours& neighbours,
                                             const fbn_backward_args* args,
                                             const fbn_private_buffers& buffers,
                                             const fbn_execution* execution);
FBN_EXPORT fbn_private_forward_call fbn_private_forward;
FBN_EXPORT fbn_private_backward_call fbn_private_backward;

// Computes again, bit for bit, the y of a training call without pooling. `mean` and `variance` are
// that call's saved statistics, and `reserve` is its reserve.
FBN_EXPORT fbn_private_forward_call fbn_private_replay;

// With samples, each direction has two calls, and the gate is computed or differentiated between.
//   fbn_private_squeeze        writes the statistics, means and mean_sums, and no y
//   fbn_private_replay         reads the gate, as in inference fbn_private_forward does
//   fbn_private_gate_gradient  writes dgate and gate_sums
//   fbn_private_backward       reads the gate, dmeans and both sums
FBN_EXPORT fbn_private_forward_call fbn_private_squeeze;
FBN_EXPORT fbn_private_backward_call fbn_private_gate_gradient;
}
