#include "client/transport/tls.h"

#include <grpcpp/security/credentials.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include <cerrno>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/grpc_setup.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

constexpr unsigned kCertificateRefreshSeconds = 1;

absl::Time ToTime(const ASN1_TIME* time) {
  std::tm parts = {};
  ASN1_TIME_to_tm(time, &parts);
  return absl::FromTM(parts, absl::UTCTimeZone());
}

std::string DateText(absl::Time time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", time, absl::UTCTimeZone());
}

// gRPC only logs a bad path, and then waits for the file to appear.
absl::Status CheckPem(const char* option, const std::string& path) {
  if (path.empty()) return absl::OkStatus();
  std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat(option, ": cannot read ", path));
  for (std::string line; std::getline(file, line);) {
    if (absl::StartsWith(line, "-----BEGIN ")) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(option, ": ", path, " is not a PEM file"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsCredentials(const TlsOptions& tls) {
  if (tls.cert.empty() != tls.key.empty()) {
    return absl::InvalidArgumentError("tls: a certificate and its key go together");
  }
  WARPLINE_RETURN_IF_ERROR(CheckPem("tls ca", tls.ca));
  WARPLINE_RETURN_IF_ERROR(CheckPem("tls cert", tls.cert));
  WARPLINE_RETURN_IF_ERROR(CheckPem("tls key", tls.key));
  if (tls.ca.empty() && tls.cert.empty()) return grpc::SslCredentials({});
  grpc::experimental::TlsChannelCredentialsOptions options;
  WatchTlsFiles(options,
                std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
                    tls.key, tls.cert, tls.ca, kCertificateRefreshSeconds),
                /*roots=*/!tls.ca.empty(), /*identity=*/!tls.cert.empty());
  return grpc::experimental::TlsCredentials(options);
}

std::string DescribeBadDates(const TlsOptions& tls) {
  using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;
  const std::unique_ptr<BIO, decltype(&BIO_free)> file(BIO_new_file(tls.cert.c_str(), "r"),
                                                       BIO_free);
  std::string problem;
  // The file may hold a chain, and any link of it can be out of date.
  while (file != nullptr && problem.empty()) {
    const Certificate link(PEM_read_bio_X509(file.get(), nullptr, nullptr, nullptr), X509_free);
    if (link == nullptr) break;
    const absl::Time start = ToTime(X509_get0_notBefore(link.get()));
    const absl::Time end = ToTime(X509_get0_notAfter(link.get()));
    if (absl::Now() < start) problem = "is not valid until " + DateText(start);
    if (absl::Now() > end) problem = "expired at " + DateText(end);
  }
  ERR_clear_error();  // The end of the file left one, which this thread's next TLS call would see.
  return problem.empty() ? "" : absl::StrCat("the client's certificate ", tls.cert, " ", problem);
}

}  // namespace warpline::client
