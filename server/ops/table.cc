#include "server/ops/table.h"

#include <algorithm>

namespace warpline::server {

// Each is in the file of its name, except that holds.cc and temporaries.cc have several.
Operation GemmOperation();
Operation SampleOperation();
Operation ScoreOperation();
Operation TopOperation();
Operation PutOperation();
Operation CreateTemporaryOperation();
Operation WriteTemporaryOperation();
Operation DropTemporaryOperation();
Operation HoldOperation();
Operation ReleaseOperation();

absl::Span<const Operation> Operations() {
  static const auto& table = *new std::vector<Operation>{
      GemmOperation(),             // First, since later self-checks trust it.
      SampleOperation(),           //
      ScoreOperation(),            //
      TopOperation(),              //
      PutOperation(),              //
      CreateTemporaryOperation(),  //
      WriteTemporaryOperation(),   //
      DropTemporaryOperation(),    //
      HoldOperation(),             //
      ReleaseOperation(),
  };
  return table;
}

const Operation* FindOperation(v1::RunRequest::KindCase kind) {
  const absl::Span<const Operation> table = Operations();
  const auto* const found = std::ranges::find(table, kind, &Operation::kind);
  return found == table.end() ? nullptr : found;
}

}  // namespace warpline::server
