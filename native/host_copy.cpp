#include "host_copy.h"

#include <pthread.h>

#include <atomic>
#include <cstring>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvtier {
namespace {

// Rows to copy, seen from the side that is written.
struct Rows {
    char* to;
    const char* from;
    i64 to_stride, from_stride, count, size_bytes;
};

void copy_rows(Rows rows) {
    for (i64 row = 0; row < rows.count; ++row)
        std::memcpy(rows.to + row * rows.to_stride, rows.from + row * rows.from_stride,
                    rows.size_bytes);
}

template <int kBytes>
void copy_items_of(Rows items) {
    for (i64 item = 0; item < items.count; ++item)
        std::memcpy(items.to + item * items.to_stride, items.from + item * items.from_stride,
                    kBytes);
}

void copy_items(Rows items) {
    switch (items.size_bytes) {
        case 1:
            return copy_items_of<1>(items);
        case 2:
            return copy_items_of<2>(items);
        case 4:
            return copy_items_of<4>(items);
        default:
            return copy_rows(items);
    }
}

#if defined(__x86_64__)

constexpr i64 kLineBytes = 64, kShortRowBytes = 1024, kRowsAhead = 8, kLongQuarterBytes = 4096;

__attribute__((target("avx2"))) inline void stream_line(char* to, const char* from) {
    const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + 1);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, high);
}

// Only whole cache lines are streamed: a part of one costs far more than a plain store.
__attribute__((target("avx2"))) void stream_rows(Rows rows) {
    // The processor's prefetcher stops at each page, so it can't follow short, distant rows.
    const bool distant = rows.from_stride != rows.size_bytes && rows.size_bytes <= kShortRowBytes;
    for (i64 row = 0; row < rows.count; ++row) {
        char* to = rows.to + row * rows.to_stride;
        const char* from = rows.from + row * rows.from_stride;
        if (distant && row + kRowsAhead < rows.count) {
            const char* ahead = from + kRowsAhead * rows.from_stride;
            for (i64 at = 0; at < rows.size_bytes; at += kLineBytes)
                __builtin_prefetch(ahead + at, 0, 2);
            __builtin_prefetch(ahead + rows.size_bytes - 1, 0, 2);
        }
        i64 at = std::min(rows.size_bytes, -reinterpret_cast<i64>(to) & (kLineBytes - 1));
        if (at) std::memcpy(to, from, at);
        // On Intel's processors, four places at once keep more reads in flight than one does. On
        // AMD's, that is a fifth slower.
        const i64 quarter = (rows.size_bytes - at) / (8 * kLineBytes) * 2 * kLineBytes;
        if (quarter >= kLongQuarterBytes && __builtin_cpu_is("intel")) {
            for (const i64 end = at + quarter; at < end; at += 2 * kLineBytes) {
                for (i64 place = at; place < at + 4 * quarter; place += quarter) {
                    stream_line(to + place, from + place);
                    stream_line(to + place + kLineBytes, from + place + kLineBytes);
                }
            }
            at += 3 * quarter;
        }
        for (; at + kLineBytes <= rows.size_bytes; at += kLineBytes)
            stream_line(to + at, from + at);
        if (at < rows.size_bytes) std::memcpy(to + at, from + at, rows.size_bytes - at);
    }
}

void finish_streaming() { _mm_sfence(); }

#else

void stream_rows(Rows rows) { copy_rows(rows); }
void finish_streaming() {}

#endif

// A process maps a shared pool's pages as it first touches them. A write maps one small page, but
// a read maps all that lie in its 64 KiB, which is several times as fast.
void map_by_reading(i64 address, i64 size_bytes) {
    constexpr i64 kFaultAroundBytes = 64 << 10;
    for (i64 at = address + (-address & (kFaultAroundBytes - 1)); at < address + size_bytes;
         at += kFaultAroundBytes)
        (void)*reinterpret_cast<volatile char*>(at);
}

void copy_piece(const Piece& piece, bool to_pool, bool stream) {
    auto orient = [&](i64 tensor, i64 pool, i64 stride, i64 count, i64 size) {
        char *ours = reinterpret_cast<char*>(tensor), *theirs = reinterpret_cast<char*>(pool);
        return to_pool ? Rows{theirs, ours, size, stride, count, size}
                       : Rows{ours, theirs, stride, size, count, size};
    };
    if (to_pool) map_by_reading(piece.pool, i64(piece.rows) * piece.row_bytes);
    if (piece.item_bytes == piece.row_bytes) {
        Rows rows = orient(piece.tensor, piece.pool, piece.row_stride, piece.rows, piece.row_bytes);
        return stream ? stream_rows(rows) : copy_rows(rows);
    }
    for (i64 row = 0; row < piece.rows; ++row)
        copy_items(orient(piece.tensor + row * piece.row_stride, piece.pool + row * piece.row_bytes,
                          piece.item_stride, piece.row_bytes / piece.item_bytes, piece.item_bytes));
}

// Threads that are copying now. Concurrent callers share the processors through it.
std::atomic<int> copying{0};
[[maybe_unused]] const int forgets_at_fork = pthread_atfork(nullptr, nullptr, [] { copying = 0; });

// Threads live for one call. That costs microseconds, and leaves nothing for a fork to break.
template <class Work>
void run_on_threads(int threads, Work work) {
    std::vector<std::thread> others;
    others.reserve(threads);
    ++copying;
    for (int busy = copying; busy < threads && int(others.size()) + 1 < threads;) {
        if (!copying.compare_exchange_weak(busy, busy + 1)) continue;
        try {
            others.emplace_back(work);
        } catch (const std::system_error&) {
            --copying;  // The process may have no more threads. Those it has do the work.
            break;
        }
        ++busy;
    }
    work();
    for (std::thread& other : others) other.join();
    copying -= int(others.size()) + 1;
}

}  // namespace

bool has_avx2() {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2");
#else
    return false;
#endif
}

void copy_on_host(const Layout& layout, const std::vector<Slot>& slots, i64 pool, i64 first_layer,
                  i64 end_layer, CopyOptions options) {
    const i64 first_part = layout.first_part[first_layer];
    const i64 parts = layout.first_part[end_layer] - first_part;
    const i64 tasks = parts * i64(slots.size());
    const bool stream = options.stream && !options.portable && has_avx2();
    std::atomic<i64> next{0};
    run_on_threads(int(std::min<i64>(std::max(options.threads, 1), tasks)), [&] {
        for (i64 task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
            cut_part(layout, layout.parts[first_part + task % parts], slots[task / parts], pool,
                     [&](const Piece& piece) { copy_piece(piece, options.to_pool, stream); });
        }
        if (stream) finish_streaming();
    });
}

}  // namespace kvtier
