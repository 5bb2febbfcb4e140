// Samples from probabilities, multiplies by resident weights, and does both in one call.
//
//   next_token [HOST:PORT]

#include <warpline/client.h>

#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  using warpline::DType;
  const auto client =
      warpline::Client::Create({.target = argc > 1 ? argv[1] : "127.0.0.1:50051"}).value();

  constexpr int kVocabulary = 128256;
  std::vector<float> probs(kVocabulary);
  probs[1234] = 1;
  const auto drawn =
      client.Sample({.probs = {{DType::kF32, 1, kVocabulary, probs.data()}}, .top_k = {50}},
                    {.timeout = absl::Seconds(10)});
  const auto token = drawn.value().tokens[0];
  std::cout << "token " << token << "\n";

  const float head[3][2] = {{1, 0}, {0, 1}, {1, 1}};
  const float hidden[2] = {2, 3};
  const warpline::MatrixView row{DType::kF32, 1, 2, hidden};
  const warpline::Weights weights = client.Put({DType::kF32, 3, 2, head}).value();

  float logits[3] = {};
  client.Gemm({.a = row, .weights = weights, .c = {DType::kF32, 1, 3, logits}}).value();
  std::cout << "logits " << logits[0] << " " << logits[1] << " " << logits[2] << "\n";

  auto pending = client.SampleAsync({.hidden = row, .weights = weights, .temperature = {0}});
  std::cout << "greedy token " << pending.Wait().value().tokens[0] << "\n";
  return client.Delete(weights.id()).ok() ? 0 : 1;
} catch (const absl::BadStatusOrAccess& error) {
  std::cerr << error.status() << "\n";
  return 1;
}
