// oneDNN's rewrite merges a BiasAddGrad with a Conv2DBackpropFilter that reads the same node,
// whichever of its outputs each reads. The bias of a shortcut would get the sum of dx, not of dz.
// So our further results reach those two through an Identity. This runs after Grappler, which would
// remove one, and on every graph, so stored ones too.
#include <algorithm>
#include <vector>

#include "cc/tf/signature.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/node_builder.h"

namespace fbn {
namespace {

using tensorflow::Edge;
using tensorflow::Graph;
using tensorflow::Node;

bool MayBeConfused(const Edge& edge) {
  const std::string& reader = edge.dst()->type_string();
  const auto is_source = [&](const BatchNormOp& op) {
    return edge.src()->type_string() == op.name;
  };
  return edge.src_output() > 0 && (reader == "BiasAddGrad" || reader == "Conv2DBackpropFilter") &&
         std::any_of(kBatchNormOps.begin(), kBatchNormOps.end(), is_source);
}

absl::Status Separate(const Edge& edge, Graph* graph) {
  Node* identity = nullptr;
  TF_RETURN_IF_ERROR(tensorflow::NodeBuilder(graph->NewName(edge.src()->name()), "Identity")
                         .Input(edge.src(), edge.src_output())
                         .Device(edge.src()->requested_device())
                         .AssignedDevice(edge.src()->assigned_device_name())
                         .Finalize(graph, &identity));
  return graph->UpdateEdge(identity, 0, edge.dst(), edge.dst_input());
}

class SeparateResults : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (!options.graph) return absl::OkStatus();
    Graph* graph = options.graph->get();
    std::vector<const Edge*> edges;
    for (const Edge* edge : graph->edges()) {
      if (MayBeConfused(*edge)) edges.push_back(edge);
    }
    for (const Edge* edge : edges) TF_RETURN_IF_ERROR(Separate(*edge, graph));
    return absl::OkStatus();
  }
};

// After the passes that make XLA's clusters. oneDNN's is in the next group.
REGISTER_OPTIMIZATION(tensorflow::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 100,
                      SeparateResults);

}  // namespace
}  // namespace fbn
