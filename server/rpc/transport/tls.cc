#include "server/rpc/transport/tls.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/auth_context.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <cstring>
#include <vector>

#include "absl/time/time.h"
#include "proto/grpc_setup.h"
#include "server/base/errors.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Takes `source`, which may be null.
std::vector<Owned<X509>> ReadCertificates(BIO* source) {
  const Owned<BIO> owner(source, BIO_free_all);
  std::vector<Owned<X509>> certificates;
  while (X509* next = source ? PEM_read_bio_X509(source, nullptr, nullptr, nullptr) : nullptr) {
    certificates.emplace_back(next, X509_free);
  }
  ERR_clear_error();  // The end of the file counts as one, and gRPC shares this thread's list.
  return certificates;
}

std::string DateText(const ASN1_TIME* time) {
  std::tm parts = {};
  ASN1_TIME_to_tm(time, &parts);
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", absl::FromTM(parts, absl::UTCTimeZone()),
                          absl::UTCTimeZone());
}

absl::Status CheckDates(const char* flag, const std::string& path, const X509& certificate) {
  if (X509_cmp_current_time(X509_get0_notAfter(&certificate)) < 0) {
    return Invalid(flag, ": the certificate in ", path, " expired at ",
                   DateText(X509_get0_notAfter(&certificate)));
  }
  if (X509_cmp_current_time(X509_get0_notBefore(&certificate)) > 0) {
    return Invalid(flag, ": the certificate in ", path, " is not valid until ",
                   DateText(X509_get0_notBefore(&certificate)));
  }
  return absl::OkStatus();
}

// A bundle may keep authorities that have expired, so one good one is enough.
absl::Status CheckAuthorities(const std::string& path) {
  absl::Status status;
  for (const auto& authority : ReadCertificates(BIO_new_file(path.c_str(), "r"))) {
    status = CheckDates("--tls-client-ca", path, *authority);
    if (status.ok()) break;
  }
  return status;
}

// A current gRPC has replaced the constructor. Create fails only without a provider.
template <typename Options>
Options NewOptions(
    const std::shared_ptr<grpc::experimental::CertificateProviderInterface>& provider) {
  if constexpr (requires { Options::Create(provider); }) {
    return Options::Create(provider).value();
  } else {
    return Options(provider);
  }
}

}  // namespace

absl::Status CheckTlsFiles(const TlsFiles& files) {
  const Owned<SSL_CTX> tls(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(tls.get(), [](char*, int, int, void*) { return -1; });
  const auto failure = [](const char* flag, const std::string& path) {
    const auto error = ERR_get_error();
    ERR_clear_error();
    char reason[256];
    ERR_error_string_n(error, reason, sizeof(reason));
    return Invalid(flag, ": cannot use ", path, ": ",
                   ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error)) : reason);
  };
  if (SSL_CTX_use_certificate_chain_file(tls.get(), files.cert.c_str()) != 1) {
    return failure("--tls-cert", files.cert);
  }
  if (SSL_CTX_use_PrivateKey_file(tls.get(), files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(tls.get()) != 1) {
    return failure("--tls-key", files.key);
  }
  WARPLINE_RETURN_IF_ERROR(
      CheckDates("--tls-cert", files.cert, *SSL_CTX_get0_certificate(tls.get())));
  if (files.client_ca.empty()) return absl::OkStatus();
  if (SSL_CTX_load_verify_file(tls.get(), files.client_ca.c_str()) != 1) {
    return failure("--tls-client-ca", files.client_ca);
  }
  return CheckAuthorities(files.client_ca);
}

std::shared_ptr<grpc::ServerCredentials> Credentials(const TlsFiles& files) {
  if (files.cert.empty()) return grpc::InsecureServerCredentials();
  const auto provider = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      files.key, files.cert, files.client_ca, /*refresh_interval_sec=*/1);
  auto options = NewOptions<grpc::experimental::TlsServerCredentialsOptions>(provider);
  WatchTlsFiles(options, provider, /*roots=*/!files.client_ca.empty(), /*identity=*/true);
  if (!files.client_ca.empty()) {
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

bool IsResumed(const grpc::AuthContext& connection) {
  const auto values = connection.FindPropertyValues(GRPC_SSL_SESSION_REUSED_PROPERTY);
  return !values.empty() && values.front() == "true";
}

absl::Status RecheckClient(const grpc::AuthContext& connection, const std::string& client_ca) {
  const Owned<X509_STORE> trusted(X509_STORE_new(), X509_STORE_free);
  const auto authorities = ReadCertificates(BIO_new_file(client_ca.c_str(), "r"));
  for (const auto& authority : authorities) X509_STORE_add_cert(trusted.get(), authority.get());

  std::string pem;  // The client's own certificate first.
  for (const char* name :
       {GRPC_X509_PEM_CERT_PROPERTY_NAME, GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME}) {
    for (const grpc::string_ref& text : connection.FindPropertyValues(name)) {
      pem.append(text.data(), text.size());
    }
  }
  const auto chain = ReadCertificates(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())));
  if (authorities.empty() || chain.empty()) return absl::OkStatus();
  const Owned<STACK_OF(X509)> links(sk_X509_new_null(),
                                    [](STACK_OF(X509) * stack) { sk_X509_free(stack); });
  for (const auto& link : chain) sk_X509_push(links.get(), link.get());

  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  X509_STORE_CTX_init(check.get(), trusted.get(), chain.front().get(), links.get());
  if (X509_verify_cert(check.get()) == 1) return absl::OkStatus();
  ERR_clear_error();
  return Retryable(absl::UnavailableError(
      absl::StrCat("the client certificate that opened this connection is no longer accepted (",
                   X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())), ")")));
}

}  // namespace warpline::server
