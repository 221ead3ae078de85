#include "tls.h"

#include <dlfcn.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <type_traits>

namespace kvtier {
namespace {

#define CONSTANT(name, theirs, value) constexpr int name = value;
KVTIER_OPENSSL_CONSTANTS(CONSTANT)

// One system call moves this much. More would not stay in a core's cache.
constexpr size_t kBufferBytes = 272 << 10;
// With a record's header and tag, and a key update.
constexpr size_t kRecordRoomBytes = kRecordBytes + 512;

// AES-128 is the fastest of these, and gRPC's first choice too.
constexpr char kTls13Ciphers[] =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";
constexpr char kTls12Ciphers[] = "@SECLEVEL=2:ECDHE+AESGCM:ECDHE+CHACHA20";

void* loaded(void* found) {
    if (!found) throw TlsError(std::string("TLS needs OpenSSL 3; install it (") + dlerror() + ")");
    return found;
}

struct OpenSsl {
    void* library = loaded(dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL));
#define FUNCTION(name, type)      \
    std::add_pointer_t<type> name = \
        reinterpret_cast<std::add_pointer_t<type>>(loaded(dlsym(library, #name)));
    KVTIER_OPENSSL_FUNCTIONS(FUNCTION)
};

const OpenSsl& lib() {
    static const OpenSsl functions;
    return functions;
}

// It empties the thread's queue of errors, which Python's ssl module may share.
std::string take_error() {
    const char* reason = lib().ERR_reason_error_string(lib().ERR_peek_last_error());
    lib().ERR_clear_error();
    return reason ? reason : "OpenSSL gives no reason";
}

void require(bool succeeded, const char* step) {
    if (!succeeded) throw TlsError(std::string("can't ") + step + ": " + take_error());
}

void add_text(std::vector<std::string>& texts, const ASN1_STRING* text) {
    unsigned char* utf8 = nullptr;
    const int size_bytes = lib().ASN1_STRING_to_UTF8(&utf8, text);
    require(size_bytes >= 0, "read a name in the certificate");
    texts.emplace_back(utf8, utf8 + size_bytes);
    lib().CRYPTO_free(utf8, __FILE__, __LINE__);
}

}  // namespace

TlsContext::TlsContext(const TlsSettings& settings)
    : context_(lib().SSL_CTX_new(lib().TLS_method()), lib().SSL_CTX_free),
      is_server_(settings.is_server),
      rekey_bytes_(settings.rekey_bytes) {
    SSL_CTX* context = context_.get();
    require(context && lib().SSL_CTX_ctrl(context, kSetMinVersion, kTls12, nullptr) &&
                lib().SSL_CTX_set_ciphersuites(context, kTls13Ciphers) &&
                lib().SSL_CTX_set_cipher_list(context, kTls12Ciphers),
            "set up TLS");
    // No session is resumed, so every connection's certificates are checked.
    lib().SSL_CTX_set_options(context, kNoRenegotiation | kNoTicket);
    lib().SSL_CTX_set_num_tickets(context, 0);
    lib().SSL_CTX_ctrl(context, kSetSessionCache, kSessionCacheOff, nullptr);
    if (!settings.certificate.empty()) {
        require(lib().SSL_CTX_use_certificate_chain_file(context, settings.certificate.c_str()),
                "use the certificate");
        require(lib().SSL_CTX_use_PrivateKey_file(context, settings.key.c_str(), kPem),
                "use the key");
    }
    if (!settings.authorities.empty()) {
        require(lib().SSL_CTX_load_verify_file(context, settings.authorities.c_str()),
                "use the authorities");
        // As in gRPC, an authority need not be a root.
        lib().X509_VERIFY_PARAM_set_flags(lib().SSL_CTX_get0_param(context), kPartialChain);
        const int mode = kVerifyPeer | (settings.admits_anonymous ? 0 : kVerifyRequired);
        lib().SSL_CTX_set_verify(context, mode, nullptr);
    }
}

TlsSession::TlsSession(const TlsContext& context, const std::string& host, bool host_is_ip)
    : ssl_(lib().SSL_new(context.context_.get()), lib().SSL_free),
      network_(nullptr, lib().BIO_free),
      rekey_bytes_(context.rekey_bytes_) {
    SSL* ssl = ssl_.get();
    BIO* network = nullptr;
    require(ssl && lib().BIO_new_bio_pair(&inner_, kBufferBytes, &network, kBufferBytes),
            "start TLS");
    network_.reset(network);
    lib().SSL_set_bio(ssl, inner_, inner_);
    if (context.is_server_) {
        lib().SSL_set_accept_state(ssl);
        return;
    }
    lib().SSL_set_connect_state(ssl);
    if (!(lib().SSL_get_verify_mode(ssl) & kVerifyPeer)) return;
    // To OpenSSL an empty name means any host, and one with a leading dot any in a domain.
    if (host.empty() || host[0] == '.' || host.find('\0') != host.npos)
        throw TlsError("no certificate can be checked against this host name");
    lib().SSL_set_hostflags(ssl, kNoPartialWildcards);
    char* name = const_cast<char*>(host.c_str());
    require(lib().SSL_set1_host(ssl, name) &&
                (host_is_ip || lib().SSL_ctrl(ssl, kSetServerName, kHostName, name)),
            "use the host name");
}

int TlsSession::handshake(int fd) {
    const std::lock_guard lock(mutex_);
    while (true) {
        lib().ERR_clear_error();
        const int result = lib().SSL_do_handshake(ssl_.get());
        const int state = lib().SSL_get_error(ssl_.get(), result);
        if (result != 1 && state != kWantRead && state != kWantWrite) fail(fd);
        if (!flush(fd)) return errno == EAGAIN ? POLLOUT : -1;
        if (result == 1) return 0;
        if (state == kWantWrite) continue;
        const ssize_t size_bytes = fill(fd);
        if (size_bytes == 0) errno = ECONNRESET;
        if (size_bytes <= 0) return errno == EAGAIN ? POLLIN : -1;
    }
}

ssize_t TlsSession::send(int fd, const iovec* vectors, size_t count) {
    const std::lock_guard lock(mutex_);
    if (!uncounted_bytes_) {
        if (!flush(fd)) return -1;
        encrypt(vectors, count);
    }
    if (!flush(fd) && errno != EAGAIN) return -1;
    // While any of the records waits here, so does a byte, and the caller comes back with it.
    size_t sent_bytes = uncounted_bytes_;
    sent_bytes -= std::min(sent_bytes, lib().BIO_ctrl_pending(network_.get()));
    size_t offered_bytes = 0;
    for (size_t at = 0; at < count && offered_bytes < sent_bytes; ++at)
        offered_bytes += vectors[at].iov_len;
    sent_bytes = std::min(sent_bytes, offered_bytes);
    uncounted_bytes_ -= sent_bytes;
    if (sent_bytes) return sent_bytes;
    errno = EAGAIN;
    return -1;
}

// Fills the buffer with records. Short stretches share one, since each record has a fixed cost.
void TlsSession::encrypt(const iovec* vectors, size_t count) {
    char joined[kRecordBytes];
    size_t at = 0, offset = 0;
    const auto take = [&](size_t limit_bytes) {
        const iovec part{static_cast<char*>(vectors[at].iov_base) + offset,
                         std::min(limit_bytes, vectors[at].iov_len - offset)};
        if ((offset += part.iov_len) == vectors[at].iov_len) ++at, offset = 0;
        return part;
    };
    lib().ERR_clear_error();
    while (at < count && lib().BIO_ctrl_get_write_guarantee(inner_) >= kRecordRoomBytes) {
        if (vectors[at].iov_len - offset >= kRecordBytes) {
            write_record(take(kRecordBytes).iov_base, kRecordBytes);
            continue;
        }
        size_t size_bytes = 0;
        while (at < count && size_bytes < kRecordBytes) {
            const iovec part = take(kRecordBytes - size_bytes);
            std::copy_n(static_cast<char*>(part.iov_base), part.iov_len, joined + size_bytes);
            size_bytes += part.iov_len;
        }
        if (size_bytes) write_record(joined, size_bytes);
    }
}

void TlsSession::write_record(const void* data, size_t size_bytes) {
    if (bytes_under_key_ >= rekey_bytes_ && lib().SSL_version(ssl_.get()) == kTls13) {
        require(lib().SSL_key_update(ssl_.get(), kKeyUpdateOneWay), "take a new key");
        bytes_under_key_ = 0;
    }
    size_t written_bytes = 0;
    require(lib().SSL_write_ex(ssl_.get(), data, size_bytes, &written_bytes), "encrypt");
    uncounted_bytes_ += written_bytes;
    bytes_under_key_ += written_bytes;
}

ssize_t TlsSession::receive(int fd, const iovec* vectors, size_t count) {
    const std::lock_guard lock(mutex_);
    lib().ERR_clear_error();
    size_t received_bytes = 0, offset = 0;
    bool has_filled = false;
    for (size_t at = 0; at < count;) {
        if (offset == vectors[at].iov_len) {
            ++at, offset = 0;
            continue;
        }
        size_t size_bytes = 0;
        if (lib().SSL_read_ex(ssl_.get(), static_cast<char*>(vectors[at].iov_base) + offset,
                              vectors[at].iov_len - offset, &size_bytes)) {
            offset += size_bytes;
            received_bytes += size_bytes;
            continue;
        }
        const int state = lib().SSL_get_error(ssl_.get(), 0);
        if (state != kWantRead && state != kZeroReturn) fail(fd);
        if (received_bytes || state == kZeroReturn) break;
        // One buffer a call, so that records without data can't keep the caller here.
        if (has_filled) {
            errno = EAGAIN;
            return -1;
        }
        if (const ssize_t filled_bytes = fill(fd); filled_bytes <= 0) return filled_bytes;
        has_filled = true;
    }
    return received_bytes;
}

// Sends the records that wait. If some stay, errno says why.
bool TlsSession::flush(int fd) {
    while (lib().BIO_ctrl_pending(network_.get())) {
        char* data;
        const int size_bytes = lib().BIO_nread0(network_.get(), &data);
        const ssize_t sent_bytes = ::send(fd, data, size_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent_bytes < 0) return false;
        lib().BIO_nread(network_.get(), &data, sent_bytes);
    }
    return true;
}

// As recv. OpenSSL has just asked for more, so its buffer is empty.
ssize_t TlsSession::fill(int fd) {
    char* room;
    const int room_bytes = lib().BIO_nwrite0(network_.get(), &room);
    require(room_bytes > 0, "receive");
    const ssize_t size_bytes = recv(fd, room, room_bytes, MSG_DONTWAIT);
    if (size_bytes > 0) lib().BIO_nwrite(network_.get(), &room, size_bytes);
    return size_bytes;
}

void TlsSession::fail(int fd) {
    std::string reason = take_error();
    const long verdict = lib().SSL_get_verify_result(ssl_.get());
    if (verdict != kVerified && lib().SSL_get_verify_mode(ssl_.get()) & kVerifyPeer)
        reason = reason + ": " + lib().X509_verify_cert_error_string(verdict);
    flush(fd);  // The alert tells the other end why.
    throw TlsError(reason);
}

bool TlsSession::has_buffered() {
    const std::lock_guard lock(mutex_);
    return lib().SSL_pending(ssl_.get()) || lib().BIO_ctrl_pending(inner_);
}

std::string TlsSession::cipher() {
    const std::lock_guard lock(mutex_);
    return lib().SSL_CIPHER_get_name(lib().SSL_get_current_cipher(ssl_.get()));
}

std::string TlsSession::certificate() {
    const std::lock_guard lock(mutex_);
    const X509* shown = lib().SSL_get0_peer_certificate(ssl_.get());
    if (!shown) return {};
    unsigned char* der = nullptr;
    const int size_bytes = lib().i2d_X509(shown, &der);
    require(size_bytes > 0, "read the certificate");
    std::string copy(der, der + size_bytes);
    lib().CRYPTO_free(der, __FILE__, __LINE__);
    return copy;
}

std::vector<std::string> TlsSession::certificate_names() {
    const std::lock_guard lock(mutex_);
    std::vector<std::string> names;
    const X509* shown = lib().SSL_get0_peer_certificate(ssl_.get());
    if (!shown) return names;
    // As in gRPC, only the first common name counts.
    const X509_NAME* subject = lib().X509_get_subject_name(shown);
    if (const int at = lib().X509_NAME_get_index_by_NID(subject, kCommonName, -1); at >= 0)
        add_text(names, lib().X509_NAME_ENTRY_get_data(lib().X509_NAME_get_entry(subject, at)));
    void* found = lib().X509_get_ext_d2i(shown, kAlternativeNames, nullptr, nullptr);
    const std::unique_ptr<GENERAL_NAMES, void (*)(GENERAL_NAMES*)> owner(
        static_cast<GENERAL_NAMES*>(found), lib().GENERAL_NAMES_free);
    const auto* others = static_cast<OPENSSL_STACK*>(found);
    for (int at = 0; at < lib().OPENSSL_sk_num(others); ++at) {
        int kind;
        const auto* other = static_cast<GENERAL_NAME*>(lib().OPENSSL_sk_value(others, at));
        const void* value = lib().GENERAL_NAME_get0_value(other, &kind);
        if (kind == kDnsName || kind == kUriName)
            add_text(names, static_cast<const ASN1_STRING*>(value));
    }
    return names;
}

}  // namespace kvtier
