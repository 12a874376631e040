// cuDNN's graph API, through its C interface: cudnn-frontend would tie the build to one version's
// headers, and the three graphs here have one operation each.
#include <algorithm>
#include <mutex>
#include <vector>

#include "cc/cudnn/engine.h"

namespace fbn::cudnn {
namespace {

// A backend descriptor. It remembers its first failure, which Finalize returns.
class Node {
 public:
  Node(const Library& library, int type) : library_(library) {
    Descriptor created = nullptr;
    status_ = library.call.create_node(type, &created);
    if (status_ == 0) descriptor_.reset(created, library.call.destroy_node);
  }

  Node& Set(int name, int type, int64_t count, In values) {
    if (status_ == 0) status_ = library_.call.set(get(), name, type, count, values);
    return *this;
  }
  template <class Value>
  Node& Set(int name, int type, const Value& value) {
    return Set(name, type, 1, static_cast<In>(&value));
  }
  Node& Link(int name, const Node& other) { return Set(name, kTypeDescriptor, other.get()); }

  Status Finalize() {
    if (status_ == 0) status_ = library_.call.finalize(get());
    return library_.Check(status_, "this problem in the graph API");
  }

  Descriptor get() const { return descriptor_.get(); }

 private:
  const Library& library_;
  std::shared_ptr<void> descriptor_;
  int status_;
};

enum class Kind { kData, kPerChannel, kScalar };

// An operation's attribute, which is also the id of the tensor in it.
struct Operand {
  int attribute;
  Kind kind;
};

Node DescribeTensor(const Library& library, const Problem& p, const Operand& operand) {
  const int64_t c = p.channels;
  std::array<int64_t, 4> sizes = {1, 1, 1, 1};
  std::array<int64_t, 4> strides = sizes;
  if (operand.kind == Kind::kPerChannel) {
    sizes = {1, c, 1, 1}, strides = {c, 1, c, c};
  } else if (operand.kind == Kind::kData && p.inner == 1) {
    sizes = {p.outer, c, 1, 1}, strides = {c, 1, c, c};
  } else if (operand.kind == Kind::kData) {
    sizes = {p.outer, c, p.inner, 1}, strides = {c * p.inner, p.inner, 1, 1};
  }
  const int real = p.dtype == FBN_FLOAT64 ? kDouble : kFloat;
  Node tensor(library, kTensor);
  tensor.Set(kTensorId, kTypeInt64, int64_t{operand.attribute})
      .Set(kTensorType, kTypeDataType, operand.kind == Kind::kData ? DataTypeOf(p.dtype) : real)
      .Set(kTensorAlignment, kTypeInt64, int64_t{16})
      .Set(kTensorDimensions, kTypeInt64, 4, sizes.data())
      .Set(kTensorStrides, kTypeInt64, 4, strides.data())
      .Set(kTensorByValue, kTypeBoolean, operand.kind == Kind::kScalar);
  return tensor;
}

class Plan {
 public:
  explicit Plan(const Library& library) : library_(library) {}

  // A failure is kept for Execute: a caller may never need this plan.
  void Build(Handle handle, const Problem& p, const Node& operation,
             std::initializer_list<Operand> operands) {
    status_ = TryBuild(handle, p, operation, operands);
  }

  const Status& status() const { return status_; }
  size_t workspace_bytes() const { return workspace_bytes_; }

  // `pointers` follow the order of the operands.
  Status Execute(Handle handle, std::initializer_list<In> pointers, Out workspace) const {
    FBN_TRY(status_);
    const auto count = static_cast<int64_t>(ids_.size());
    Node pack(library_, kPack);
    FBN_TRY(pack.Set(kPackIds, kTypeInt64, count, ids_.data())
                .Set(kPackPointers, kTypePointer, count, static_cast<In>(pointers.begin()))
                .Set(kPackWorkspace, kTypePointer, workspace)
                .Finalize());
    // cuDNN promises thread safety only for separate handles, and a plan holds the one that made
    // it.
    const std::lock_guard lock(executing_);
    return library_.Check(library_.call.execute(handle, nodes_.back().get(), pack.get()),
                          "running a graph");
  }

 private:
  Status TryBuild(Handle handle, const Problem& p, Node operation,
                  std::initializer_list<Operand> operands) {
    for (const Operand& operand : operands) {
      FBN_TRY(nodes_.emplace_back(DescribeTensor(library_, p, operand)).Finalize());
      operation.Link(operand.attribute, nodes_.back());
      ids_.push_back(operand.attribute);
    }
    FBN_TRY(operation.Finalize());
    Node graph(library_, kGraph);
    FBN_TRY(
        graph.Set(kGraphHandle, kTypeHandle, handle).Link(kGraphOperations, operation).Finalize());
    nodes_.push_back(operation);
    nodes_.push_back(graph);
    for (const int mode : {kFastHeuristics, kFallbackHeuristics}) {
      for (const Node& config : Candidates(graph, mode)) {
        Node plan(library_, kPlan);
        if (!plan.Set(kPlanHandle, kTypeHandle, handle)
                 .Link(kPlanEngineConfig, config)
                 .Finalize()
                 .ok())
          continue;
        nodes_.push_back(config);
        nodes_.push_back(plan);
        int64_t count = 0;
        return library_.Check(
            library_.call.get(plan.get(), kPlanWorkspace, kTypeInt64, 1, &count, &workspace_bytes_),
            "sizing a graph");
      }
    }
    return Unsupported("cuDNN's graph API has no engine for this problem: use backend auto");
  }

  std::vector<Node> Candidates(const Node& graph, int mode) const {
    constexpr int kMostCandidates = 8;
    Node heuristics(library_, kHeuristics);
    heuristics.Link(kHeuristicsGraph, graph).Set(kHeuristicsMode, kTypeHeuristicsMode, mode);
    if (!heuristics.Finalize().ok()) return {};
    std::vector<Node> configs;
    std::array<Descriptor, kMostCandidates> descriptors{};
    for (Descriptor& descriptor : descriptors)
      descriptor = configs.emplace_back(library_, kEngineConfig).get();
    int64_t count = 0;
    if (library_.call.get(heuristics.get(), kHeuristicsResults, kTypeDescriptor, kMostCandidates,
                          &count, static_cast<Out>(descriptors.data())) != 0) {
      return {};
    }
    return {configs.begin(), configs.begin() + std::min<int64_t>(count, kMostCandidates)};
  }

  const Library& library_;
  Status status_;
  std::vector<int64_t> ids_;
  std::vector<Node> nodes_;  // All that the plan refers to, and last the plan.
  size_t workspace_bytes_ = 0;
  mutable std::mutex executing_;
};

class GraphEngine final : public Engine {
 public:
  GraphEngine(const Library& library, Handle handle, const Problem& p)
      : forward_(library), backward_(library), wide_(p.dtype == FBN_FLOAT64) {
    constexpr Kind kData = Kind::kData, kPerChannel = Kind::kPerChannel;
    Node forward(library, kNormForward);
    forward.Set(kForwardMode, kTypeNormMode, kBatchNorm)
        .Set(kForwardPhase, kTypeNormPhase, p.training ? kTrainingPhase : kInferencePhase);
    const auto build_forward = [&](auto... more) {
      forward_.Build(handle, p, forward,
                     {{kForwardX, kData},
                      {kForwardY, kData},
                      {kForwardScale, kPerChannel},
                      {kForwardOffset, kPerChannel},
                      {kForwardMean, kPerChannel},
                      {kForwardInvVariance, kPerChannel},
                      more...});
    };
    p.training ? build_forward(Operand{kForwardEpsilon, Kind::kScalar}) : build_forward();
    Node backward(library, kNormBackward);
    backward_.Build(handle, p, backward.Set(kBackwardMode, kTypeNormMode, kBatchNorm),
                    {{kBackwardX, kData},
                     {kBackwardDy, kData},
                     {kBackwardDx, kData},
                     {kBackwardScale, kPerChannel},
                     {kBackwardMean, kPerChannel},
                     {kBackwardInvVariance, kPerChannel},
                     {kBackwardDscale, kPerChannel},
                     {kBackwardDoffset, kPerChannel}});
    sizes_ = {forward_.workspace_bytes(), backward_.workspace_bytes(), 0};
  }

  const Status& forward_status() const { return forward_.status(); }
  bool takes_inv_variance() const override { return true; }

  Status Training(Handle handle, const Buffers& b, double epsilon) const override {
    alignas(16) const double wide = epsilon;
    alignas(16) const auto narrow = static_cast<float>(epsilon);
    return forward_.Execute(handle,
                            {b.x, b.y, b.scale, b.offset, b.mean, b.inv_variance,
                             wide_ ? static_cast<In>(&wide) : &narrow},
                            b.workspace);
  }

  Status Inference(Handle handle, const Buffers& b, double /*epsilon*/) const override {
    return forward_.Execute(handle, {b.x, b.y, b.scale, b.offset, b.mean, b.inv_variance},
                            b.workspace);
  }

  Status Backward(Handle handle, const Buffers& b, double /*epsilon*/) const override {
    return backward_.Execute(
        handle, {b.x, b.dy, b.dx, b.scale, b.mean, b.inv_variance, b.dscale, b.doffset},
        b.workspace);
  }

 private:
  Plan forward_;
  Plan backward_;
  bool wide_;
};

}  // namespace

Status MakeGraphEngine(const Library& library, Handle handle, const Problem& p,
                       EnginePointer* engine) {
  auto made = std::make_shared<GraphEngine>(library, handle, p);
  FBN_TRY(made->forward_status());
  *engine = std::move(made);
  return {};
}

}  // namespace fbn::cudnn
