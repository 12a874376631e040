// The part of cuDNN's interface that we call, declared here so that one build serves every
// version. tests/cc/cudnn_declarations_test.cc compares it with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fbn::cudnn {

using Handle = void*;
using Descriptor = void*;
using In = const void*;
using Out = void*;

// X(our name, cuDNN's name, value)
#define FBN_CUDNN_CONSTANTS(X)                                                   \
  X(kFloat, CUDNN_DATA_FLOAT, 0)                                                 \
  X(kDouble, CUDNN_DATA_DOUBLE, 1)                                               \
  X(kHalf, CUDNN_DATA_HALF, 2)                                                   \
  X(kBfloat16, CUDNN_DATA_BFLOAT16, 9)                                           \
  X(kNchw, CUDNN_TENSOR_NCHW, 0)                                                 \
  X(kNhwc, CUDNN_TENSOR_NHWC, 1)                                                 \
  X(kPerActivation, CUDNN_BATCHNORM_PER_ACTIVATION, 0)                           \
  X(kSpatial, CUDNN_BATCHNORM_SPATIAL, 1)                                        \
  X(kPersistent, CUDNN_BATCHNORM_SPATIAL_PERSISTENT, 2)                          \
  X(kOpsPlain, CUDNN_BATCHNORM_OPS_BN, 0)                                        \
  X(kOpsActivation, CUDNN_BATCHNORM_OPS_BN_ACTIVATION, 1)                        \
  X(kOpsAddActivation, CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION, 2)                 \
  X(kRelu, CUDNN_ACTIVATION_RELU, 1)                                             \
  X(kPropagateNan, CUDNN_PROPAGATE_NAN, 1)                                       \
  X(kTypeHandle, CUDNN_TYPE_HANDLE, 0)                                           \
  X(kTypeDataType, CUDNN_TYPE_DATA_TYPE, 1)                                      \
  X(kTypeBoolean, CUDNN_TYPE_BOOLEAN, 2)                                         \
  X(kTypeInt64, CUDNN_TYPE_INT64, 3)                                             \
  X(kTypePointer, CUDNN_TYPE_VOID_PTR, 6)                                        \
  X(kTypeHeuristicsMode, CUDNN_TYPE_HEUR_MODE, 8)                                \
  X(kTypeDescriptor, CUDNN_TYPE_BACKEND_DESCRIPTOR, 15)                          \
  X(kTypeNormMode, CUDNN_TYPE_NORM_MODE, 27)                                     \
  X(kTypeNormPhase, CUDNN_TYPE_NORM_FWD_PHASE, 28)                               \
  X(kEngineConfig, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 3)                        \
  X(kHeuristics, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, 4)                         \
  X(kPlan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5)                           \
  X(kGraph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15)                         \
  X(kPack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, 16)                            \
  X(kTensor, CUDNN_BACKEND_TENSOR_DESCRIPTOR, 17)                                \
  X(kNormForward, CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR, 29)           \
  X(kNormBackward, CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR, 30)         \
  X(kBatchNorm, CUDNN_BATCH_NORM, 2)                                             \
  X(kInferencePhase, CUDNN_NORM_FWD_INFERENCE, 0)                                \
  X(kTrainingPhase, CUDNN_NORM_FWD_TRAINING, 1)                                  \
  X(kFallbackHeuristics, CUDNN_HEUR_MODE_FALLBACK, 2)                            \
  X(kFastHeuristics, CUDNN_HEUR_MODE_A, 3)                                       \
  X(kHeuristicsMode, CUDNN_ATTR_ENGINEHEUR_MODE, 200)                            \
  X(kHeuristicsGraph, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, 201)                \
  X(kHeuristicsResults, CUDNN_ATTR_ENGINEHEUR_RESULTS, 202)                      \
  X(kPlanHandle, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, 400)                          \
  X(kPlanEngineConfig, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401)             \
  X(kPlanWorkspace, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402)               \
  X(kGraphHandle, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, 800)                         \
  X(kGraphOperations, CUDNN_ATTR_OPERATIONGRAPH_OPS, 801)                        \
  X(kTensorAlignment, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 900)                     \
  X(kTensorType, CUDNN_ATTR_TENSOR_DATA_TYPE, 901)                               \
  X(kTensorDimensions, CUDNN_ATTR_TENSOR_DIMENSIONS, 902)                        \
  X(kTensorStrides, CUDNN_ATTR_TENSOR_STRIDES, 903)                              \
  X(kTensorId, CUDNN_ATTR_TENSOR_UNIQUE_ID, 906)                                 \
  X(kTensorByValue, CUDNN_ATTR_TENSOR_IS_BY_VALUE, 908)                          \
  X(kPackIds, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, 1000)                          \
  X(kPackPointers, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, 1001)                  \
  X(kPackWorkspace, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, 1003)                     \
  X(kForwardMode, CUDNN_ATTR_OPERATION_NORM_FWD_MODE, 2000)                      \
  X(kForwardPhase, CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, 2001)                    \
  X(kForwardX, CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, 2002)                        \
  X(kForwardMean, CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, 2003)                 \
  X(kForwardInvVariance, CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, 2004)  \
  X(kForwardScale, CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, 2005)               \
  X(kForwardOffset, CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, 2006)               \
  X(kForwardEpsilon, CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC, 2007)           \
  X(kForwardY, CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, 2013)                        \
  X(kBackwardMode, CUDNN_ATTR_OPERATION_NORM_BWD_MODE, 2100)                     \
  X(kBackwardX, CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, 2101)                       \
  X(kBackwardMean, CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, 2102)                \
  X(kBackwardInvVariance, CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, 2103) \
  X(kBackwardDy, CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, 2104)                     \
  X(kBackwardScale, CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, 2105)              \
  X(kBackwardDscale, CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, 2107)            \
  X(kBackwardDoffset, CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, 2108)            \
  X(kBackwardDx, CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, 2109)

#define FBN_DEFINE_CONSTANT(ours, theirs, value) inline constexpr int ours = value;
FBN_CUDNN_CONSTANTS(FBN_DEFINE_CONSTANT)
#undef FBN_DEFINE_CONSTANT

// X(our name, cuDNN's name, parameter types...). Each returns a status.
#define FBN_CUDNN_BASIC_FUNCTIONS(X) \
  X(create, cudnnCreate, Handle*)    \
  X(destroy, cudnnDestroy, Handle)   \
  X(set_stream, cudnnSetStream, Handle, void*)

#define FBN_CUDNN_PLAIN_FUNCTIONS(X)                                                         \
  X(create_tensor, cudnnCreateTensorDescriptor, Descriptor*)                                 \
  X(destroy_tensor, cudnnDestroyTensorDescriptor, Descriptor)                                \
  X(set_tensor, cudnnSetTensor4dDescriptor, Descriptor, int, int, int, int, int, int)        \
  X(derive_vector, cudnnDeriveBNTensorDescriptor, Descriptor, Descriptor, int)               \
  X(inference, cudnnBatchNormalizationForwardInference, Handle, int, In, In, Descriptor, In, \
    Descriptor, Out, Descriptor, In, In, In, In, double)                                     \
  X(training, cudnnBatchNormalizationForwardTraining, Handle, int, In, In, Descriptor, In,   \
    Descriptor, Out, Descriptor, In, In, double, Out, Out, double, Out, Out)                 \
  X(backward, cudnnBatchNormalizationBackward, Handle, int, In, In, In, In, Descriptor, In,  \
    Descriptor, In, Descriptor, Out, Descriptor, In, Out, Out, double, In, In)

#define FBN_CUDNN_EX_FUNCTIONS(X)                                                                  \
  X(create_activation, cudnnCreateActivationDescriptor, Descriptor*)                               \
  X(destroy_activation, cudnnDestroyActivationDescriptor, Descriptor)                              \
  X(set_activation, cudnnSetActivationDescriptor, Descriptor, int, int, double)                    \
  X(training_ex_workspace, cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, Handle, int,  \
    int, Descriptor, Descriptor, Descriptor, Descriptor, Descriptor, size_t*)                      \
  X(backward_ex_workspace, cudnnGetBatchNormalizationBackwardExWorkspaceSize, Handle, int, int,    \
    Descriptor, Descriptor, Descriptor, Descriptor, Descriptor, Descriptor, Descriptor, size_t*)   \
  X(ex_reserve, cudnnGetBatchNormalizationTrainingExReserveSpaceSize, Handle, int, int,            \
    Descriptor, Descriptor, size_t*)                                                               \
  X(training_ex, cudnnBatchNormalizationForwardTrainingEx, Handle, int, int, In, In, Descriptor,   \
    In, Descriptor, In, Descriptor, Out, Descriptor, In, In, double, Out, Out, double, Out, Out,   \
    Descriptor, Out, size_t, Out, size_t)                                                          \
  X(backward_ex, cudnnBatchNormalizationBackwardEx, Handle, int, int, In, In, In, In, Descriptor,  \
    In, Descriptor, In, Descriptor, In, Descriptor, Out, Descriptor, Out, Descriptor, In, In, Out, \
    Out, double, In, In, Descriptor, Out, size_t, Out, size_t)

#define FBN_CUDNN_GRAPH_FUNCTIONS(X)                                             \
  X(create_node, cudnnBackendCreateDescriptor, int, Descriptor*)                 \
  X(destroy_node, cudnnBackendDestroyDescriptor, Descriptor)                     \
  X(set, cudnnBackendSetAttribute, Descriptor, int, int, int64_t, In)            \
  X(get, cudnnBackendGetAttribute, Descriptor, int, int, int64_t, int64_t*, Out) \
  X(finalize, cudnnBackendFinalize, Descriptor)                                  \
  X(execute, cudnnBackendExecute, Handle, Descriptor, Descriptor)

#define FBN_CUDNN_FUNCTIONS(X) \
  FBN_CUDNN_BASIC_FUNCTIONS(X) \
  FBN_CUDNN_PLAIN_FUNCTIONS(X) FBN_CUDNN_EX_FUNCTIONS(X) FBN_CUDNN_GRAPH_FUNCTIONS(X)

// Null where the library lacks the symbol.
struct Functions {
#define FBN_DECLARE_FUNCTION(ours, theirs, ...) int (*ours)(__VA_ARGS__) = nullptr;
  FBN_CUDNN_FUNCTIONS(FBN_DECLARE_FUNCTION)
#undef FBN_DECLARE_FUNCTION
};

// What Functions::backward is where Interface::one_blend_pair holds.
using BackwardWithOnePair = int (*)(Handle, int, In, In, Descriptor, In, Descriptor, In, Descriptor,
                                    Out, Descriptor, In, Out, Out, double, In, In);

}  // namespace fbn::cudnn
