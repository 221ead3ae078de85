#include "ring.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace kvtier {
namespace {

// Positive: bytes that were put into the sender's ring. Negative: bytes taken out of the other.
using Note = int32_t;

// One end copies a step while the other copies an earlier one.
constexpr size_t kSteps = 4;

// A Unix socket takes so few bytes whole, or not at all.
bool send_note(int fd, Note note) {
    return send(fd, &note, sizeof note, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof note;
}

// Calls `copy` with each stretch, up to `limit_bytes` in all. Returns how much that was.
template <class Copy>
size_t for_stretches(const iovec* vectors, size_t count, size_t limit_bytes, Copy copy) {
    size_t done_bytes = 0;
    for (size_t at = 0; at < count && done_bytes < limit_bytes; ++at) {
        const size_t size_bytes = std::min(vectors[at].iov_len, limit_bytes - done_bytes);
        copy(static_cast<char*>(vectors[at].iov_base), done_bytes, size_bytes);
        done_bytes += size_bytes;
    }
    return done_bytes;
}

// Writes around the cache. Out of a ring, which is in the cache, that is twice as fast as memcpy.
void copy_streaming(char* to, const char* from, size_t size_bytes) {
    size_t at = 0;
#if defined(__x86_64__)
    // Whole cache lines only: a part of one costs far more than a plain store.
    constexpr size_t kLineBytes = 64;
    // When the target is a few bytes past the source within their pages, each load waits for the
    // store before it, and streaming is up to 20 times slower.
    const size_t distance = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
    if (distance % 4096 < 2 * kLineBytes) return void(std::memcpy(to, from, size_bytes));
    at = std::min(size_bytes, -reinterpret_cast<uintptr_t>(to) % kLineBytes);
    std::memcpy(to, from, at);
    for (const size_t end = size_bytes - (size_bytes - at) % kLineBytes; at < end; at += 16)
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
#endif
    std::memcpy(to + at, from + at, size_bytes - at);
}

void finish_streaming() {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

ssize_t fail(int error) {
    errno = error;
    return -1;
}

}  // namespace

Ring::Ring(char* memory, size_t size_bytes, bool is_first)
    : ring_bytes_(size_bytes / 2),
      step_bytes_(ring_bytes_ / kSteps),
      outgoing_(memory + (is_first ? 0 : ring_bytes_)),
      incoming_(memory + (is_first ? ring_bytes_ : 0)) {
    if (!step_bytes_ || ring_bytes_ > INT32_MAX)
        throw std::invalid_argument("a ring's size is out of range");
}

ssize_t Ring::send(int fd, const iovec* vectors, size_t count) {
    const std::lock_guard lock(mutex_);
    if (sent_ - freed_ == ring_bytes_) {
        if (const ssize_t got = read_notes(fd); got <= 0) return got ? got : fail(EPIPE);
        if (sent_ - freed_ == ring_bytes_) return fail(EAGAIN);
    }
    const size_t at = sent_ % ring_bytes_;
    const size_t room = std::min({ring_bytes_ - (sent_ - freed_), ring_bytes_ - at, step_bytes_});
    const size_t size_bytes =
        for_stretches(vectors, count, room, [&](const char* data, size_t offset, size_t size) {
            std::memcpy(outgoing_ + at + offset, data, size);
        });
    if (size_bytes && !send_note(fd, Note(size_bytes))) return -1;
    sent_ += size_bytes;
    return size_bytes;
}

ssize_t Ring::receive(int fd, const iovec* vectors, size_t count) {
    const std::lock_guard lock(mutex_);
    if (arrived_ == received_) {
        if (const ssize_t got = read_notes(fd); got <= 0) return got;
        if (arrived_ == received_) return fail(EAGAIN);
    }
    const size_t at = received_ % ring_bytes_;
    const size_t ready = std::min({size_t(arrived_ - received_), ring_bytes_ - at, step_bytes_});
    const size_t size_bytes =
        for_stretches(vectors, count, ready, [&](char* data, size_t offset, size_t size) {
            copy_streaming(data, incoming_ + at + offset, size);
        });
    finish_streaming();
    received_ += size_bytes;
    if (received_ - told_ >= step_bytes_) {
        // At most kSteps of these are unread, so only an end that breaks the rules has no room. One
        // that has closed needs no note, and what it sent before still counts.
        if (!send_note(fd, -Note(received_ - told_)) && errno == EAGAIN) return fail(ENOBUFS);
        told_ = received_;
    }
    return size_bytes;
}

// As recv.
ssize_t Ring::read_notes(int fd) {
    const ssize_t got = recv(fd, notes_ + notes_bytes_, sizeof notes_ - notes_bytes_, MSG_DONTWAIT);
    if (got <= 0) return got;
    notes_bytes_ += got;
    size_t at = 0;
    for (Note note; at + sizeof note <= notes_bytes_; at += sizeof note) {
        std::memcpy(&note, notes_ + at, sizeof note);
        if (note > 0 && uint64_t(note) <= ring_bytes_ - (arrived_ - told_)) {
            arrived_ += note;
        } else if (note < 0 && uint64_t(-int64_t(note)) <= sent_ - freed_) {
            freed_ += -int64_t(note);
        } else {
            notes_bytes_ = 0;
            return fail(EPROTO);
        }
    }
    std::memmove(notes_, notes_ + at, notes_bytes_ -= at);
    return got;
}

bool Ring::has_buffered() {
    const std::lock_guard lock(mutex_);
    return arrived_ > received_;
}

short Ring::send_events() {
    const std::lock_guard lock(mutex_);
    return sent_ - freed_ == ring_bytes_ ? POLLIN : POLLOUT;
}

}  // namespace kvtier
