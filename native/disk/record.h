// The disk tier's record. kvtier/tiers/disk/record.py has the same layout, and explains it.
#pragma once

#include <array>
#include <cstddef>

#include "hash.h"

namespace kvtier {

constexpr size_t kBlockBytes = 4096;
constexpr size_t kMinHeaderBytes = 256;

using Key = std::array<char, 32>;

struct Extent {
    uint64_t first_block, blocks;
};

struct Location {
    uint64_t serial;  // Big-endian, and never 0.
    Key key;
    uint64_t checksum, stored_bytes, first_block;
    uint32_t extents, coding;

    uint64_t blocks() const {
        return (kMinHeaderBytes + stored_bytes + kBlockBytes - 1) / kBlockBytes;
    }
};

struct Record {
    Location location;
    Key parent, name_space;
    uint64_t start, size_bytes;
    uint32_t tokens, extents_hash;
    uint64_t seal;
    double used_at;

    uint64_t compute_seal(uint64_t seed) const {
        return Hash(seed).add(this, offsetof(Record, seal)).digest();
    }
};

static_assert(sizeof(Location) == 72 && sizeof(Record) == 176);

}  // namespace kvtier
