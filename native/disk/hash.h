// XXH64, over bytes that lie in several pieces. The tests compare it with the xxhash library.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace kvtier {

class Hash {
public:
    explicit Hash(uint64_t seed = 0)
        : seed_(seed), lanes_{seed + kP1 + kP2, seed + kP2, seed, seed - kP1} {}

    Hash& add(const void* data, size_t size_bytes) {
        auto at = static_cast<const char*>(data);
        const size_t held = total_bytes_ % kStripe;
        total_bytes_ += size_bytes;
        if (held) {
            const size_t taken = std::min(size_bytes, kStripe - held);
            std::memcpy(rest_ + held, at, taken);
            if (held + taken < kStripe) return *this;
            absorb(rest_, kStripe);
            at += taken;
            size_bytes -= taken;
        }
        const size_t whole = size_bytes - size_bytes % kStripe;
        absorb(at, whole);
        std::memcpy(rest_, at + whole, size_bytes - whole);
        return *this;
    }

    uint64_t digest() const {
        uint64_t hash = seed_ + kP5;
        if (total_bytes_ >= kStripe) {
            hash = rotate(lanes_[0], 1) + rotate(lanes_[1], 7) + rotate(lanes_[2], 12) +
                   rotate(lanes_[3], 18);
            for (const uint64_t lane : lanes_) hash = (hash ^ mix(0, lane)) * kP1 + kP4;
        }
        hash += total_bytes_;
        const char *at = rest_, *const end = rest_ + total_bytes_ % kStripe;
        for (; end - at >= 8; at += 8)
            hash = rotate(hash ^ mix(0, load<uint64_t>(at)), 27) * kP1 + kP4;
        for (; end - at >= 4; at += 4) hash = rotate(hash ^ load<uint32_t>(at) * kP1, 23) * kP2 + kP3;
        for (; at < end; ++at) hash = rotate(hash ^ load<uint8_t>(at) * kP5, 11) * kP1;
        hash = (hash ^ hash >> 33) * kP2;
        hash = (hash ^ hash >> 29) * kP3;
        return hash ^ hash >> 32;
    }

private:
    static constexpr size_t kStripe = 32, kPrefetchBytes = 4096;
    static constexpr uint64_t kP1 = 0x9E3779B185EBCA87, kP2 = 0xC2B2AE3D27D4EB4F,
                              kP3 = 0x165667B19E3779F9, kP4 = 0x85EBCA77C2B2AE63,
                              kP5 = 0x27D4EB2F165667C5;

    template <class Word>
    static uint64_t load(const char* at) {
        Word word;
        std::memcpy(&word, at, sizeof word);
        return word;
    }
    static uint64_t rotate(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }
    static uint64_t mix(uint64_t lane, uint64_t word) { return rotate(lane + word * kP2, 31) * kP1; }

    void absorb(const char* at, size_t size_bytes) {
        auto [a, b, c, d] = lanes_;
        for (const char* const end = at + size_bytes; at < end; at += kStripe) {
            // What a drive has just delivered is in no cache, and the CPU stops at a page's end.
            __builtin_prefetch(reinterpret_cast<char*>(uintptr_t(at) + kPrefetchBytes));
            a = mix(a, load<uint64_t>(at));
            b = mix(b, load<uint64_t>(at + 8));
            c = mix(c, load<uint64_t>(at + 16));
            d = mix(d, load<uint64_t>(at + 24));
        }
        lanes_[0] = a, lanes_[1] = b, lanes_[2] = c, lanes_[3] = d;
    }

    uint64_t seed_, lanes_[4], total_bytes_ = 0;
    char rest_[kStripe];
};

}  // namespace kvtier
