#include "cc/tf/steps.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace fbn {
namespace {

void Append(const char* names, std::vector<Operand>* list) {
  for (const std::string_view name : absl::StrSplit(names, ' ', absl::SkipEmpty())) {
    for (const OperandSpec& operand : kOperands) {
      if (name == operand.name) list->push_back(operand.value);
    }
  }
}

}  // namespace

absl::Status StepLists::Read(const std::vector<std::string>& steps, bool is_backward) {
  bool is_valid = !steps.empty() && std::set(steps.begin(), steps.end()).size() == steps.size();
  for (const std::string& name : steps) {
    const auto* step = std::find_if(kSteps.begin(), kSteps.end(),
                                    [&](const StepSpec& known) { return name == known.name; });
    is_valid = is_valid && step != kSteps.end() && step->calls.has_value() == (name == steps[0]);
    if (!is_valid) break;
    if (const auto& calls = step->calls) call = (*calls)[is_backward];
    const StepOperands& own = is_backward ? step->backward : step->forward;
    Append(own.reads, &operands);
    Append(own.gives, &results);
  }
  if (is_valid) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "steps is [", absl::StrJoin(steps, ", "),
      "]: start with a step of steps.h that has calls, and go on with others, each once"));
}

}  // namespace fbn

// One row, as its name and its four lists with commas between them. Past the last, it is empty.
extern "C" const char* fbn_private_step(size_t index) {
  thread_local std::string row;
  if (index >= fbn::kSteps.size()) return "";
  const fbn::StepSpec& step = fbn::kSteps[index];
  row = absl::StrJoin(
      {step.name, step.forward.reads, step.forward.gives, step.backward.reads, step.backward.gives},
      ",");
  return row.c_str();
}
