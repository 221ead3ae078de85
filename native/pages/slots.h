// Writes the `slots` of a Window in cache.proto. From Python, each would cost a microsecond.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvtier::pages {

inline void put_varint(std::string& out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
    out += static_cast<char>(value);
}

inline void put_number(std::string& out, int field, uint64_t value) {
    put_varint(out, field << 3);
    put_varint(out, value);
}

inline void put_bytes(std::string& out, int field, std::string_view value) {
    put_varint(out, field << 3 | 2);
    put_varint(out, value.size());
    out += value;
}

enum WindowField { kSlots = 1 };
enum SlotField { kStart = 1, kTokens, kFirst, kEnd, kRuns, kTier, kOnGpu };

}  // namespace kvtier::pages
