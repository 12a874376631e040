/* Batch norm, residual add and activation in one step: the C API of libfused_bn.so.
 *
 * Per channel, over its M = outer * inner values:
 *
 *   y = activation(scale * (x - mean) / sqrt(variance + epsilon) + offset + side_input)
 *
 * With add_after_activation, side_input is added to the activation's result instead.
 *
 * "Tensors" (x, y, side_input, dy, dx, dz) are dense [outer, channels, inner] arrays of the
 * problem's dtype. "Vectors" have one value per channel: float, or double for FBN_FLOAT64.
 * The caller owns all memory, which lies on the problem's device and is aligned to its element
 * (`cudnn` declines inputs that are not aligned to 16 bytes).
 * An output tensor may be the very buffer of an input tensor (dx over dy; y over x where no
 * backward follows). No other overlap is allowed.
 *
 * Every function is thread-safe. One that rejects its arguments has written nothing. On the `cpu`
 * and `cuda` back ends a call allocates nothing, starts no thread, does not synchronize, can be
 * captured in a CUDA graph, and gives the same bits each time on the same device. Only the first
 * calls on a device allocate, to load its kernels.
 *
 * Start each struct from its FBN_*_INIT. Compile against the header that came with the library:
 * a struct of another size is an error. */
#ifndef FUSED_BN_H_
#define FUSED_BN_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FBN_API_VERSION 2
#define FBN_EXPORT __attribute__((visibility("default")))

/* The largest dimension, and the largest number of elements. */
#define FBN_MAX_ELEMENTS (INT64_C(1) << 48)

typedef enum fbn_status {
  FBN_OK = 0,
  FBN_INVALID_ARGUMENT = 1,
  FBN_UNSUPPORTED = 2, /* The back end declined, or is not available. */
  FBN_OUT_OF_MEMORY = 3,
  FBN_INTERNAL = 4 /* CUDA or cuDNN failed. */
} fbn_status;

enum fbn_device { FBN_DEVICE_CPU = 0, FBN_DEVICE_CUDA = 1 /* The thread's current GPU. */ };

enum fbn_backend {
  FBN_BACKEND_AUTO = 0, /* `cpu` or `cuda`, which take every problem. */
  FBN_BACKEND_CPU = 1,
  FBN_BACKEND_CUDA = 2,
  FBN_BACKEND_CUDNN = 3
};

enum fbn_dtype { FBN_FLOAT32 = 0, FBN_FLOAT16 = 1, FBN_BFLOAT16 = 2, FBN_FLOAT64 = 3 };

enum fbn_layout { FBN_CHANNELS_LAST = 0, FBN_CHANNELS_FIRST = 1 };

enum fbn_mode {
  FBN_MODE_PERSISTENT = 0,    /* As spatial, and lets `cudnn` use its fused persistent kernels. */
  FBN_MODE_SPATIAL = 1,       /* One statistic per channel. */
  FBN_MODE_PER_ACTIVATION = 2 /* One statistic per position in a sample. */
};

enum fbn_activation {
  FBN_ACTIVATION_NONE = 0,
  FBN_ACTIVATION_RELU = 1,
  FBN_ACTIVATION_RELU6 = 2,
  FBN_ACTIVATION_LEAKY_RELU = 3,
  FBN_ACTIVATION_SILU = 4,
  FBN_ACTIVATION_HARD_SILU = 5,
  /* Since version 2: */
  FBN_ACTIVATION_GELU = 6,      /* The exact form. */
  FBN_ACTIVATION_GELU_TANH = 7, /* The approximation. */
  FBN_ACTIVATION_MISH = 8,
  FBN_ACTIVATION_ELU = 9 /* With alpha 1. */
};

/* What to compute. A backward call takes the problem of its forward call. */
typedef struct fbn_problem {
  size_t struct_size;
  double epsilon;        /* Used as given; at least fbn_min_epsilon(). */
  double factor;         /* running = (1 - factor) * old + factor * batch. From 0 to 1. */
  double negative_slope; /* Of FBN_ACTIVATION_LEAKY_RELU. */
  int32_t training;      /* 1: the batch's mean and biased variance. 0: given (global) ones. */
  int32_t bessel;        /* 1: the running variance takes the batch's times M / max(M - 1, 1). */
  int64_t outer;
  int64_t channels;
  int64_t inner;
  int32_t dtype;      /* fbn_dtype */
  int32_t mode;       /* fbn_mode */
  int32_t activation; /* fbn_activation */
  int32_t has_side_input;
  int32_t device;        /* fbn_device */
  int32_t backend;       /* fbn_backend */
  int32_t deterministic; /* 1: a back end that cannot promise repeatable bits declines. */
  int32_t reserved;      /* 0 */
  /* Since version 2: */
  int32_t add_after_activation; /* 1: y = activation(...) + side_input, whose gradient is dy. */
  /* 1: other streams run long kernels, such as an all-reduce. `cuda` then makes no cooperative
   * launch, which would wait for the whole GPU. */
  int32_t shares_device;
} fbn_problem;
#define FBN_PROBLEM_INIT {sizeof(fbn_problem), 1e-3, 1.0, 0.2, 1, 1}

/* destination = alpha * result + beta * destination, after the activation.
 * With beta 0 the destination is never read. */
typedef struct fbn_blend {
  double alpha;
  double beta;
} fbn_blend;

typedef struct fbn_forward_args {
  size_t struct_size;
  fbn_blend blend; /* Of y. */
  const void* x;
  const void* side_input; /* If and only if the problem has one. */
  const void* scale;      /* NULL means 1. */
  const void* offset;     /* NULL means 0. */
  /* Inference: the statistics to use. Training: the old running statistics, which an empty or
   * non-finite batch leaves as they are. With factor 1 they may be NULL; such a batch then gives
   * NaN. */
  const void* mean;
  const void* variance;
  void* y;
  /* The rest is for training. Each pair may be NULL. */
  void* running_mean; /* May be the buffers of mean and variance. */
  void* running_variance;
  void* saved_mean;         /* The batch's mean ... */
  void* saved_inv_variance; /* ... and its 1 / sqrt(variance + epsilon). */
  void* reserve; /* State for backward, aligned to 8 bytes. NULL where no backward follows. */
  size_t reserve_bytes;
  /* Synchronized training: every replica's fbn_moments, [replicas, 3, channels], to be merged in
   * place of the statistics of x. */
  const double* replica_moments;
  int64_t replicas;
} fbn_forward_args;
#define FBN_FORWARD_ARGS_INIT {sizeof(fbn_forward_args), {1.0, 0.0}}

typedef struct fbn_backward_args {
  size_t struct_size;
  fbn_blend data_blend;      /* Of dx and dz. */
  fbn_blend parameter_blend; /* Of dscale and doffset. */
  const void* dy;
  const void* x;
  /* As in forward, if an activation follows its addition. Training with ReLU on `cpu` or `cuda`
   * does not need it. */
  const void* side_input;
  /* Forward's result, unblended. `cudnn` needs it to train with ReLU. In a data-only backward with
   * given statistics, it can replace x and side_input, which are then NULL, if the last step of
   * forward is ReLU, or there is no activation. */
  const void* y;
  const void* scale;
  const void* offset;
  const void* mean; /* Inference: the given statistics. */
  const void* variance;
  const void* saved_mean; /* Training: from forward, or NULL to compute them again from x. */
  const void* saved_inv_variance;
  /* From forward. `cpu` and `cuda` can read each other's, and do without one if the saved
   * statistics are NULL and the problem is not add + ReLU. */
  const void* reserve;
  size_t reserve_bytes;
  void* dx;
  void* dz;     /* The side input's gradient. May be NULL. */
  void* dscale; /* Each may be NULL; both for a data-only backward. */
  void* doffset;
  /* Synchronized training: every replica's fbn_gradient_sums, [replicas, 3, channels]. */
  const double* replica_sums;
  int64_t replicas;
} fbn_backward_args;
#define FBN_BACKWARD_ARGS_INIT {sizeof(fbn_backward_args), {1.0, 0.0}, {1.0, 0.0}}

/* The caller's threads. `run` calls work(argument) on the calling thread, and on up to
 * `helpers` others at the same time, and returns when every call that began has returned. The
 * calls share their work, so a busy pool may leave helpers out. */
typedef struct fbn_thread_pool {
  void (*run)(void* self, int32_t helpers, void (*work)(void*), void* argument);
  void* self;
  int32_t threads; /* The calling thread included. */
} fbn_thread_pool;

/* cuDNN's handles and cached plans. Threads, streams and devices may share one. */
typedef struct fbn_context fbn_context;

/* Where a call runs. */
typedef struct fbn_execution {
  size_t struct_size;
  void* workspace; /* Scratch for one call; its contents do not matter. */
  size_t workspace_bytes;
  const fbn_thread_pool* pool; /* `cpu`: NULL runs on the calling thread. */
  void* stream;                /* `cuda`, `cudnn`: a cudaStream_t. */
  fbn_context* context;        /* `cudnn`: required. */
} fbn_execution;
#define FBN_EXECUTION_INIT {sizeof(fbn_execution)}

/* The library's FBN_API_VERSION. */
FBN_EXPORT int32_t fbn_api_version(void);

/* Why this thread's last failing call failed. Valid until its next one. */
FBN_EXPORT const char* fbn_last_error(void);

/* FBN_OK if the back end can run on this machine; fbn_last_error() says why not. */
FBN_EXPORT fbn_status fbn_backend_available(int32_t backend);

/* Text for people: what an available back end runs on. Valid until this thread's next call. */
FBN_EXPORT fbn_status fbn_backend_description(int32_t backend, const char** text);

/* The smallest epsilon that the back end takes: 0, except with cuDNN before 7.5. */
FBN_EXPORT fbn_status fbn_min_epsilon(int32_t backend, double* epsilon);

/* Sets outer, channels, inner and mode from a shape in memory order, of rank 2 or more.
 * parameter_dims, unless NULL, receives the `rank` dimensions of the vectors, such as
 * [1, C, 1, 1]. */
FBN_EXPORT fbn_status fbn_set_shape(fbn_problem* problem, int32_t rank, const int64_t* dims,
                                    int32_t layout, int32_t mode, int64_t* parameter_dims);

/* Bytes of workspace (at least this many) and of reserve (exactly this many). Each result may be
 * NULL. For `cpu` and `cuda` they depend on the problem alone, and context may be NULL. */
FBN_EXPORT fbn_status fbn_query_sizes(const fbn_problem* problem, fbn_context* context,
                                      size_t* forward_workspace, size_t* backward_workspace,
                                      size_t* reserve);

FBN_EXPORT fbn_status fbn_forward(const fbn_problem* problem, const fbn_forward_args* args,
                                  const fbn_execution* execution);

FBN_EXPORT fbn_status fbn_backward(const fbn_problem* problem, const fbn_backward_args* args,
                                   const fbn_execution* execution);

/* Synchronized training, on `cpu` and `cuda`. Each replica calls fbn_moments, gathers all results
 * in one order and calls fbn_forward; then fbn_gradient_sums, gathers and calls fbn_backward. */

/* Writes [3, channels]: the count, the mean and the sum of squared deviations. Takes the forward
 * workspace. */
FBN_EXPORT fbn_status fbn_moments(const fbn_problem* problem, const void* x, double* moments,
                                  const fbn_execution* execution);

/* Writes [3, channels], and this replica's own dscale and doffset; ignores dx and dz. In training
 * it needs the saved statistics. Takes the backward workspace. */
FBN_EXPORT fbn_status fbn_gradient_sums(const fbn_problem* problem, const fbn_backward_args* args,
                                        double* sums, const fbn_execution* execution);

/* output = 1 / sqrt(input + epsilon), over `count` FBN_FLOAT32 or FBN_FLOAT64 values. */
FBN_EXPORT fbn_status fbn_variance_to_inv_variance(int32_t device, int32_t dtype, int64_t count,
                                                   double epsilon, const void* input, void* output,
                                                   void* stream);

/* output = max(0, 1 / input^2 - epsilon) * sample_size / max(sample_size - 1, 1). */
FBN_EXPORT fbn_status fbn_inv_variance_to_variance(int32_t device, int32_t dtype, int64_t count,
                                                   double epsilon, int64_t sample_size,
                                                   const void* input, void* output, void* stream);

FBN_EXPORT fbn_status fbn_context_create(fbn_context** context);
FBN_EXPORT void fbn_context_destroy(fbn_context* context);

/* A pool for callers that have none. It starts threads - 1 threads. */
FBN_EXPORT fbn_status fbn_thread_pool_create(int32_t threads, fbn_thread_pool** pool);
FBN_EXPORT void fbn_thread_pool_destroy(fbn_thread_pool* pool);

#ifdef __cplusplus
}
#endif

#endif /* FUSED_BN_H_ */
