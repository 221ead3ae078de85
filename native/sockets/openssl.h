// The part of OpenSSL 3's stable interface that kvtier calls.
//
// The system's library is loaded when TLS is first used. So a build needs no OpenSSL, a wheel
// carries none, and the system's security updates apply. tests/wire/test_tls_sockets.py compares
// every declaration here with OpenSSL's own headers.
#pragma once

#include <cstddef>
#include <cstdint>

using ASN1_STRING = struct asn1_string_st;
using BIO = struct bio_st;
using GENERAL_NAME = struct GENERAL_NAME_st;
using GENERAL_NAMES = struct stack_st_GENERAL_NAME;
using OPENSSL_STACK = struct stack_st;
using SSL = struct ssl_st;
using SSL_CIPHER = struct ssl_cipher_st;
using SSL_CTX = struct ssl_ctx_st;
using SSL_METHOD = struct ssl_method_st;
using X509 = struct x509_st;
using X509_NAME = struct X509_name_st;
using X509_NAME_ENTRY = struct X509_name_entry_st;
using X509_STORE_CTX = struct x509_store_ctx_st;
using X509_VERIFY_PARAM = struct X509_VERIFY_PARAM_st;

// Each is ours, OpenSSL's name for it, and its value.
#define KVTIER_OPENSSL_CONSTANTS(C)                                    \
    C(kAlternativeNames, NID_subject_alt_name, 85)                     \
    C(kCommonName, NID_commonName, 13)                                 \
    C(kDnsName, GEN_DNS, 2)                                            \
    C(kUriName, GEN_URI, 6)                                            \
    C(kHostName, TLSEXT_NAMETYPE_host_name, 0)                         \
    C(kKeyUpdateOneWay, SSL_KEY_UPDATE_NOT_REQUESTED, 0)               \
    C(kNoPartialWildcards, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, 4)    \
    C(kNoRenegotiation, SSL_OP_NO_RENEGOTIATION, 1 << 30)              \
    C(kNoTicket, SSL_OP_NO_TICKET, 1 << 14)                            \
    C(kPartialChain, X509_V_FLAG_PARTIAL_CHAIN, 0x80000)               \
    C(kPem, SSL_FILETYPE_PEM, 1)                                       \
    C(kRecordBytes, SSL3_RT_MAX_PLAIN_LENGTH, 16384)                   \
    C(kSessionCacheOff, SSL_SESS_CACHE_OFF, 0)                         \
    C(kSetMinVersion, SSL_CTRL_SET_MIN_PROTO_VERSION, 123)             \
    C(kSetServerName, SSL_CTRL_SET_TLSEXT_HOSTNAME, 55)                \
    C(kSetSessionCache, SSL_CTRL_SET_SESS_CACHE_MODE, 44)              \
    C(kTls12, TLS1_2_VERSION, 0x0303)                                  \
    C(kTls13, TLS1_3_VERSION, 0x0304)                                  \
    C(kVerified, X509_V_OK, 0)                                         \
    C(kVerifyPeer, SSL_VERIFY_PEER, 1)                                 \
    C(kVerifyRequired, SSL_VERIFY_FAIL_IF_NO_PEER_CERT, 2)             \
    C(kWantRead, SSL_ERROR_WANT_READ, 2)                               \
    C(kWantWrite, SSL_ERROR_WANT_WRITE, 3)                             \
    C(kZeroReturn, SSL_ERROR_ZERO_RETURN, 6)

#define KVTIER_OPENSSL_FUNCTIONS(F)                                                 \
    F(ASN1_STRING_to_UTF8, int(unsigned char**, const ASN1_STRING*))                \
    F(BIO_ctrl_get_write_guarantee, size_t(BIO*))                                   \
    F(BIO_ctrl_pending, size_t(BIO*))                                               \
    F(BIO_free, int(BIO*))                                                          \
    F(BIO_new_bio_pair, int(BIO**, size_t, BIO**, size_t))                          \
    F(BIO_nread, int(BIO*, char**, int))                                            \
    F(BIO_nread0, int(BIO*, char**))                                                \
    F(BIO_nwrite, int(BIO*, char**, int))                                           \
    F(BIO_nwrite0, int(BIO*, char**))                                               \
    F(CRYPTO_free, void(void*, const char*, int))                                   \
    F(ERR_clear_error, void())                                                      \
    F(ERR_peek_last_error, unsigned long())                                         \
    F(ERR_reason_error_string, const char*(unsigned long))                          \
    F(GENERAL_NAMES_free, void(GENERAL_NAMES*))                                     \
    F(GENERAL_NAME_get0_value, void*(const GENERAL_NAME*, int*))                    \
    F(OPENSSL_sk_num, int(const OPENSSL_STACK*))                                    \
    F(OPENSSL_sk_value, void*(const OPENSSL_STACK*, int))                           \
    F(SSL_CIPHER_get_name, const char*(const SSL_CIPHER*))                          \
    F(SSL_CTX_ctrl, long(SSL_CTX*, int, long, void*))                               \
    F(SSL_CTX_free, void(SSL_CTX*))                                                 \
    F(SSL_CTX_get0_param, X509_VERIFY_PARAM*(SSL_CTX*))                             \
    F(SSL_CTX_load_verify_file, int(SSL_CTX*, const char*))                         \
    F(SSL_CTX_new, SSL_CTX*(const SSL_METHOD*))                                     \
    F(SSL_CTX_set_cipher_list, int(SSL_CTX*, const char*))                          \
    F(SSL_CTX_set_ciphersuites, int(SSL_CTX*, const char*))                         \
    F(SSL_CTX_set_num_tickets, int(SSL_CTX*, size_t))                               \
    F(SSL_CTX_set_options, uint64_t(SSL_CTX*, uint64_t))                            \
    F(SSL_CTX_set_verify, void(SSL_CTX*, int, int (*)(int, X509_STORE_CTX*)))       \
    F(SSL_CTX_use_PrivateKey_file, int(SSL_CTX*, const char*, int))                 \
    F(SSL_CTX_use_certificate_chain_file, int(SSL_CTX*, const char*))               \
    F(SSL_ctrl, long(SSL*, int, long, void*))                                       \
    F(SSL_do_handshake, int(SSL*))                                                  \
    F(SSL_free, void(SSL*))                                                         \
    F(SSL_get0_peer_certificate, X509*(const SSL*))                                 \
    F(SSL_get_current_cipher, const SSL_CIPHER*(const SSL*))                        \
    F(SSL_get_error, int(const SSL*, int))                                          \
    F(SSL_get_verify_mode, int(const SSL*))                                         \
    F(SSL_get_verify_result, long(const SSL*))                                      \
    F(SSL_key_update, int(SSL*, int))                                               \
    F(SSL_new, SSL*(SSL_CTX*))                                                      \
    F(SSL_pending, int(const SSL*))                                                 \
    F(SSL_read_ex, int(SSL*, void*, size_t, size_t*))                               \
    F(SSL_set1_host, int(SSL*, const char*))                                        \
    F(SSL_set_accept_state, void(SSL*))                                             \
    F(SSL_set_bio, void(SSL*, BIO*, BIO*))                                          \
    F(SSL_set_connect_state, void(SSL*))                                            \
    F(SSL_set_hostflags, void(SSL*, unsigned))                                      \
    F(SSL_version, int(const SSL*))                                                 \
    F(SSL_write_ex, int(SSL*, const void*, size_t, size_t*))                        \
    F(TLS_method, const SSL_METHOD*())                                              \
    F(X509_NAME_ENTRY_get_data, ASN1_STRING*(const X509_NAME_ENTRY*))               \
    F(X509_NAME_get_entry, X509_NAME_ENTRY*(const X509_NAME*, int))                 \
    F(X509_NAME_get_index_by_NID, int(const X509_NAME*, int, int))                  \
    F(X509_VERIFY_PARAM_set_flags, int(X509_VERIFY_PARAM*, unsigned long))          \
    F(X509_get_ext_d2i, void*(const X509*, int, int*, int*))                        \
    F(X509_get_subject_name, X509_NAME*(const X509*))                               \
    F(X509_verify_cert_error_string, const char*(long))                             \
    F(i2d_X509, int(const X509*, unsigned char**))
