#ifndef WARPLINE_SERVER_BASE_CLAIM_H_
#define WARPLINE_SERVER_BASE_CLAIM_H_

#include <concepts>
#include <memory>
#include <utility>

namespace warpline::server {

// Something taken from an `Issuer`, such as bytes of a budget or a place in a queue. It is given
// back when the last copy is destroyed. Claims on different issuers are different types.
template <typename Issuer>
class [[nodiscard]] Claim {
 public:
  // Holds nothing.
  Claim() = default;

  template <std::invocable GiveBack>
  explicit Claim(GiveBack give_back)
      : owner_(nullptr, [give_back = std::move(give_back)](const void*) { give_back(); }) {}

  bool held() const { return owner_.use_count() > 0; }

 private:
  std::shared_ptr<const void> owner_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BASE_CLAIM_H_
