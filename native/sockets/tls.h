// TLS on a non-blocking socket. OpenSSL makes and reads the records; this moves many at a time.
#pragma once

#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "layer.h"
#include "openssl.h"

namespace kvtier {

struct TlsError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct TlsSettings {
    bool is_server;
    // Paths of PEM files, or empty. Without authorities, the other end is not checked.
    std::string certificate, key, authorities;
    // Whether a server with authorities also admits a client that shows no certificate.
    bool admits_anonymous;
    // Under TLS 1.3, a session takes a new key after it has sent this much.
    uint64_t rekey_bytes;
};

class TlsContext {
public:
    explicit TlsContext(const TlsSettings& settings);

private:
    friend class TlsSession;
    std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context_;
    bool is_server_;
    uint64_t rekey_bytes_;
};

// Besides what they return, its calls throw TlsError.
class TlsSession : public Layer {
public:
    // A client that has authorities needs the host that the server's certificate must name.
    TlsSession(const TlsContext& context, const std::string& host, bool host_is_ip);

    // 0 once it is over, the poll events to wait for, or -1 with errno set.
    int handshake(int fd);

    ssize_t send(int fd, const iovec* vectors, size_t count) override;
    ssize_t receive(int fd, const iovec* vectors, size_t count) override;
    bool has_buffered() override;

    std::string cipher();
    // The other end's, as DER. Empty if it has shown none.
    std::string certificate();
    // Its first common name, and its DNS and URI alternative names, as UTF-8.
    std::vector<std::string> certificate_names();

private:
    void encrypt(const iovec* vectors, size_t count);
    void write_record(const void* data, size_t size_bytes);
    bool flush(int fd);
    ssize_t fill(int fd);
    [[noreturn]] void fail(int fd);

    std::mutex mutex_;
    std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
    // The socket's side of OpenSSL's two buffers of records.
    std::unique_ptr<BIO, int (*)(BIO*)> network_;
    BIO* inner_ = nullptr;
    const uint64_t rekey_bytes_;
    uint64_t bytes_under_key_ = 0;
    // Encrypted, but not yet counted by `send`.
    size_t uncounted_bytes_ = 0;
};

}  // namespace kvtier
