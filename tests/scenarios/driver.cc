// Lets the scenarios in tests/e2e/test_scenarios*.py call the C++ library, through libraries.py.
//
// The argument is a JSON object of ClientOptions. Each line of standard input is a JSON command,
// which runs on a thread of its own and gets one line of reply with the same "tag":
//
//   {"tag": 1, "op": "put", "matrix": {"dtype": "f16", "rows": 2, "columns": 8, "path": "b"}}
//   {"tag": 1, "code": 0, "result": {"handle": 0, "id": "5f0c...", ...}}
//
// A matrix is a file of raw elements, which "shared" has read into a SharedMatrix. Weights are an
// id or name, or the number of a handle. To add an operation, write a method of Driver and list it
// in `Run`.

#include <algorithm>
#include <bit>
#include <fstream>
#include <functional>
#include <iostream>
#include <list>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tensor/status_macros.h"
#include "warpline/client.h"

namespace warpline {
namespace {

using Json = nlohmann::json;
using Reply = absl::StatusOr<Json>;

template <typename T>
void Read(const Json& from, const char* key, T& into) {
  if (from.contains(key)) from.at(key).get_to(into);
}

template <typename T>
void Read(const Json& from, const char* key, std::optional<T>& into) {
  if (from.contains(key)) into = from.at(key).get<T>();
}

DType TypeNamed(const std::string& name) {
  for (const DType dtype :
       {DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kI64, DType::kBool}) {
    if (name == TraitsOf(dtype).name) return dtype;
  }
  throw std::invalid_argument("no type is called " + name);
}

// Reads the file anew each time, so that a test can change a matrix after it was put.
MatrixReader ReaderOf(const Json& matrix) {
  MatrixReader reader{TypeNamed(matrix.at("dtype")), matrix.at("rows"), matrix.at("columns"), {}};
  const int64_t row_bytes = reader.columns * TraitsOf(reader.dtype).bytes;
  reader.read = [path = matrix.at("path").get<std::string>(), row_bytes](int64_t first_row,
                                                                         int64_t rows, void* out) {
    std::ifstream file(path, std::ios::binary);
    file.seekg(first_row * row_bytes).read(static_cast<char*>(out), rows * row_bytes);
    return file ? absl::OkStatus() : absl::DataLossError("cannot read " + path);
  };
  return reader;
}

// One command, with the memory that its matrices occupy.
class Command {
 public:
  Command(Json json, const Client& client) : json_(std::move(json)), client_(client) {}

  const Json& json() const { return json_; }

  CallOptions options() const {
    if (!json_.contains("timeout")) return {};
    return {.timeout = absl::Seconds(json_.at("timeout").get<double>())};
  }

  absl::StatusOr<std::optional<MatrixView>> Matrix(const char* key) {
    if (!json_.contains(key)) return std::nullopt;
    const MatrixReader reader = ReaderOf(json_.at(key));
    WARPLINE_ASSIGN_OR_RETURN(const MutableMatrixView room, Room(key));
    WARPLINE_RETURN_IF_ERROR(reader.read(0, reader.rows, room.data));
    return MatrixView{room.dtype, room.rows, room.columns, room.data};
  }

  absl::StatusOr<MutableMatrixView> Room(const char* key) {
    const auto [dtype, rows, columns, read] = ReaderOf(json_.at(key));
    if (json_.at(key).value("shared", false)) {
      WARPLINE_ASSIGN_OR_RETURN(shared_.emplace_back(), client_.MakeShared(dtype, rows, columns));
      return shared_.back().mutable_view();
    }
    std::string& bytes = memory_.emplace_back(rows * columns * TraitsOf(dtype).bytes, '\0');
    return MutableMatrixView{dtype, rows, columns, bytes.data()};
  }

 private:
  Json json_;
  const Client& client_;
  std::list<std::string> memory_;
  std::list<SharedMatrix> shared_;
};

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// JSON has no NaN or infinity, so floats travel as their bits.
Json Bits(const std::vector<float>& values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [](float x) { return std::bit_cast<uint32_t>(x); });
  return bits;
}

Json Describe(const TensorInfo& info) {
  return {{"id", info.id},
          {"names", info.names},
          {"shape", {info.rows, info.columns}},
          {"has_bias", info.has_bias},
          {"scale", OrNull(info.scale)},
          {"soft_cap", OrNull(info.soft_cap)},
          {"preloaded", info.preloaded},
          {"missed_replicas", info.missed_replicas},
          {"age_seconds", info.age_seconds},
          {"idle_seconds", OrNull(info.idle_seconds)}};
}

// What the results of Sample, Score and Top share.
Json DescribeRows(const auto& result) {
  Json reply = {{"weights", result.weights}, {"bad_rows", Json::array()}};
  for (const BadRow& bad : result.bad_rows) reply["bad_rows"].push_back({bad.row, bad.reason});
  return reply;
}

// What the results of Sample and Score share.
Json DescribeDistribution(const auto& result) {
  Json reply = DescribeRows(result);
  reply["logprobs"] = Bits(result.logprobs);
  reply["entropy"] = Bits(result.entropy);
  reply["top_logprobs"] = reply["kept"] = Json::array();
  for (const TopLogprobs& top : result.top_logprobs) {
    reply["top_logprobs"].push_back({top.tokens, Bits(top.logprobs)});
  }
  for (const KeptSet& kept : result.kept) {
    reply["kept"].push_back({kept.count, kept.tokens, Bits(kept.logprobs)});
  }
  return reply;
}

// What the arguments of Sample and Score share.
absl::Status ReadDistribution(Command& command, auto& args) {
  const Json& json = command.json();
  WARPLINE_ASSIGN_OR_RETURN(args.probs, command.Matrix("probs"));
  WARPLINE_ASSIGN_OR_RETURN(args.logits, command.Matrix("logits"));
  WARPLINE_ASSIGN_OR_RETURN(args.hidden, command.Matrix("hidden"));
  Read(json, "top_k", args.top_k);
  Read(json, "top_p", args.top_p);
  Read(json, "min_p", args.min_p);
  Read(json, "temperature", args.temperature);
  Read(json, "prompt_tokens", args.prompt_tokens);
  Read(json, "output_tokens", args.output_tokens);
  Read(json, "repetition_penalty", args.repetition_penalty);
  Read(json, "frequency_penalty", args.frequency_penalty);
  Read(json, "presence_penalty", args.presence_penalty);
  Read(json, "logprobs", args.logprobs);
  Read(json, "kept", args.kept);
  if (json.contains("logprobs_mode")) {
    const bool raw = json.at("logprobs_mode") == "raw";
    args.logprobs_mode = raw ? LogprobsMode::kRaw : LogprobsMode::kProcessed;
  }
  for (const Json& row : json.value("logit_bias", Json::array())) {
    args.logit_bias.push_back({row.at("tokens"), row.at("values")});
  }
  return absl::OkStatus();
}

// Thread-safe.
class Driver {
 public:
  explicit Driver(Client client) : client_(std::move(client)) {}

  Reply Run(const Json& json) {
    Command command(json, client_);
    const std::map<std::string, Reply (Driver::*)(Command&)> operations = {
        {"sample", &Driver::Sample},   {"score", &Driver::Score}, {"top", &Driver::Top},
        {"gemm", &Driver::Gemm},       {"put", &Driver::Put},     {"hold", &Driver::Hold},
        {"release", &Driver::Release}, {"list", &Driver::List},   {"delete", &Driver::Delete},
        {"info", &Driver::Info}};
    return std::invoke(operations.at(command.json().at("op")), this, command);
  }

 private:
  // What the arguments of Sample, Score and Top share.
  absl::Status ReadRows(Command& command, auto& args) {
    const Json& json = command.json();
    args.weights = WeightsOf(command);
    WARPLINE_ASSIGN_OR_RETURN(const std::optional<MatrixView> one_off, command.Matrix("b"));
    if (one_off) {
      WARPLINE_ASSIGN_OR_RETURN(args.weights, client_.Temporary(*one_off));
    }
    WARPLINE_ASSIGN_OR_RETURN(args.allowed_tokens, command.Matrix("allowed_tokens"));
    WARPLINE_ASSIGN_OR_RETURN(args.allowed_bitmask, command.Matrix("allowed_bitmask"));
    for (const Json& row : json.value("allowed_ids", Json::array())) {
      args.allowed_ids.push_back(row.is_null() ? AllowedIds{.all = true}
                                               : AllowedIds{.tokens = row});
    }
    Read(json, "first_row", args.first_row);
    Read(json, "skip_bad_rows", args.skip_bad_rows);
    return absl::OkStatus();
  }

  Reply Sample(Command& command) {
    SampleArgs args;
    WARPLINE_RETURN_IF_ERROR(ReadRows(command, args));
    WARPLINE_RETURN_IF_ERROR(ReadDistribution(command, args));
    Read(command.json(), "seed", args.seed);
    Read(command.json(), "row_seeds", args.row_seeds);
    Read(command.json(), "step", args.step);
    WARPLINE_ASSIGN_OR_RETURN(const SampleResult result, client_.Sample(args, command.options()));
    Json reply = DescribeDistribution(result);
    reply["tokens"] = result.tokens;
    reply["seed"] = OrNull(result.seed);
    return reply;
  }

  Reply Score(Command& command) {
    ScoreArgs args;
    WARPLINE_RETURN_IF_ERROR(ReadRows(command, args));
    WARPLINE_RETURN_IF_ERROR(ReadDistribution(command, args));
    Read(command.json(), "tokens", args.tokens);
    WARPLINE_ASSIGN_OR_RETURN(const ScoreResult result, client_.Score(args, command.options()));
    return DescribeDistribution(result);
  }

  Reply Top(Command& command) {
    WARPLINE_ASSIGN_OR_RETURN(const std::optional<MatrixView> hidden, command.Matrix("hidden"));
    TopArgs args{.hidden = hidden.value_or(MatrixView{})};
    WARPLINE_RETURN_IF_ERROR(ReadRows(command, args));
    Read(command.json(), "n", args.n);
    WARPLINE_ASSIGN_OR_RETURN(const TopResult result, client_.Top(args, command.options()));
    Json reply = DescribeRows(result);
    reply["ids"] = result.ids;
    reply["scores"] = Bits(result.scores);
    return reply;
  }

  // Writes the result to the file that "c" names.
  Reply Gemm(Command& command) {
    const Json& json = command.json();
    WARPLINE_ASSIGN_OR_RETURN(const std::optional<MatrixView> a, command.Matrix("a"));
    WARPLINE_ASSIGN_OR_RETURN(const MutableMatrixView c, command.Room("c"));
    GemmArgs args{.a = a.value_or(MatrixView{}), .weights = WeightsOf(command), .c = c};
    WARPLINE_ASSIGN_OR_RETURN(args.b, command.Matrix("b"));
    Read(json, "first_row", args.first_row);
    Read(json, "refuse_overflow", args.refuse_overflow);
    WARPLINE_RETURN_IF_ERROR(client_.Gemm(args, command.options()).status());
    std::ofstream(json.at("c").at("path").get<std::string>(), std::ios::binary)
        .write(static_cast<const char*>(c.data), c.rows * c.columns * TraitsOf(c.dtype).bytes);
    return Json();
  }

  Reply Put(Command& command) {
    const Json& json = command.json();
    PutOptions put;
    Read(json, "name", put.name);
    for (const uint32_t bits : json.value("bias", Json::array()))
      put.bias.push_back(std::bit_cast<float>(bits));
    Read(json, "scale", put.scale);
    Read(json, "soft_cap", put.soft_cap);
    if (json.contains("path"))
      return Keep(client_.PutFile(json.at("path"), put, command.options()));
    return Keep(client_.Put(ReaderOf(json.at("matrix")), put, command.options()));
  }

  Reply Hold(Command& command) {
    return Keep(client_.Hold(command.json().at("name"), command.options()));
  }

  Reply Release(Command& command) {
    const std::lock_guard lock(mutex_);
    handles_.at(command.json().at("weights")) = {};
    return Json();
  }

  Reply List(Command& command) {
    WARPLINE_ASSIGN_OR_RETURN(const std::vector<TensorInfo> held, client_.List(command.options()));
    Json reply = Json::array();
    for (const TensorInfo& info : held) reply.push_back(Describe(info));
    return reply;
  }

  Reply Delete(Command& command) {
    WARPLINE_RETURN_IF_ERROR(client_.Delete(command.json().at("id"), command.options()));
    return Json();
  }

  Reply Info(Command& command) {
    WARPLINE_ASSIGN_OR_RETURN(const ServerInfo info, client_.Info(command.options()));
    return Json{{"replica", info.replica}, {"weights_bytes", info.weights_bytes}};
  }

  Reply Keep(const absl::StatusOr<Weights>& weights) {
    WARPLINE_RETURN_IF_ERROR(weights.status());
    Json reply = Describe(weights->info());
    const std::lock_guard lock(mutex_);
    reply["handle"] = handles_.size();
    handles_.push_back(*weights);
    return reply;
  }

  Weights WeightsOf(const Command& command) {
    const Json weights = command.json().value("weights", Json());
    if (weights.is_null()) return {};
    if (weights.is_string()) return Weights(weights.get<std::string>());
    const std::lock_guard lock(mutex_);
    return handles_.at(weights);
  }

  const Client client_;
  std::mutex mutex_;
  std::vector<Weights> handles_;
};

ClientOptions ClientOptionsOf(const Json& json) {
  ClientOptions options;
  Read(json, "target", options.target);
  Read(json, "connections", options.connections);
  Read(json, "piece_bytes", options.piece_bytes);
  Read(json, "metadata", options.metadata);
  if (json.contains("retry_for")) {
    options.retry_for = absl::Seconds(json.at("retry_for").get<double>());
  }
  if (json.contains("tls")) {
    TlsOptions& tls = options.tls.emplace();
    Read(json.at("tls"), "ca", tls.ca);
    Read(json.at("tls"), "cert", tls.cert);
    Read(json.at("tls"), "key", tls.key);
    Read(json.at("tls"), "server_name", tls.server_name);
  }
  return options;
}

void Print(const Json& tag, const Reply& reply) {
  const Json line = {{"tag", tag},
                     {"code", reply.status().raw_code()},
                     {"message", std::string(reply.status().message())},
                     {"result", reply.value_or(Json())}};
  std::cout << line.dump() << '\n' << std::flush;
}

// The first reply, with a null tag, says whether the client could be made.
void Serve(const Json& options) {
  absl::StatusOr<Client> client = Client::Create(ClientOptionsOf(options));
  Print(nullptr, client.ok() ? Reply(Json()) : Reply(client.status()));
  if (!client.ok()) return;
  Driver driver(*std::move(client));
  std::mutex output;
  std::vector<std::jthread> threads;
  std::cin.tie(nullptr);  // Or reading would flush the output, without its lock.
  for (std::string line; std::getline(std::cin, line);) {
    threads.emplace_back([&, command = Json::parse(line)] {
      const Reply reply = driver.Run(command);
      const std::lock_guard lock(output);
      Print(command.at("tag"), reply);
    });
  }
}

}  // namespace
}  // namespace warpline

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: scenario-driver CLIENT_OPTIONS_AS_JSON\n";
    return 2;
  }
  warpline::Serve(nlohmann::json::parse(argv[1]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
