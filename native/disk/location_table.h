// A hash table from a chunk's key to its location, at about 90 bytes a chunk.
#pragma once

#include <deque>
#include <random>
#include <vector>

#include "record.h"

namespace kvtier {

class LocationTable {
public:
    const std::deque<Location>& rows() const { return rows_; }

    const Location* find(const Key& key) const {
        const Slot& slot = slots_[probe(key, hash_of(key))];
        return slot.row == kEmpty ? nullptr : &rows_[slot.row];
    }

    void reserve(size_t rows) {
        size_t size = slots_.size();
        while (size * 3 < rows * 4) size *= 2;
        if (size == slots_.size()) return;
        std::vector<Slot> old(size);
        old.swap(slots_);
        for (const Slot& slot : old) {
            if (slot.row == kEmpty) continue;
            size_t at = home(slot.hash);
            while (slots_[at].row != kEmpty) at = next(at);
            slots_[at] = slot;
        }
    }

    void prefetch(const Key& key) const { __builtin_prefetch(&slots_[home(hash_of(key))]); }

    void put(const Location& location) {
        reserve(rows_.size() + 1);
        const uint32_t hash = hash_of(location.key);
        Slot& slot = slots_[probe(location.key, hash)];
        if (slot.row == kEmpty) {
            rows_.emplace_back();
            slot = {hash, uint32_t(rows_.size() - 1)};
        }
        rows_[slot.row] = location;
    }

    void erase(const Key& key) {
        size_t gap = probe(key, hash_of(key));
        const uint32_t row = slots_[gap].row;
        if (row == kEmpty) return;
        // The last row takes the place of this one, so that the rows stay dense.
        const Location last = rows_.back();
        slots_[probe(last.key, hash_of(last.key))].row = row;
        rows_[row] = last;
        rows_.pop_back();
        // No slot may be left with an empty one between its home and itself.
        for (size_t at = next(gap); slots_[at].row != kEmpty; at = next(at)) {
            if (home(at - slots_[at].hash) >= home(at - gap)) {
                slots_[gap] = slots_[at];
                gap = at;
            }
        }
        slots_[gap] = {};
    }

private:
    static constexpr uint32_t kEmpty = UINT32_MAX;
    struct Slot {
        uint32_t hash = 0, row = kEmpty;
    };

    uint32_t hash_of(const Key& key) const { return Hash(seed_).add(&key, sizeof key).digest(); }
    size_t home(size_t hash) const { return hash & (slots_.size() - 1); }
    size_t next(size_t at) const { return home(at + 1); }

    // The key's slot, or the empty one that it would take.
    size_t probe(const Key& key, uint32_t hash) const {
        for (size_t at = home(hash);; at = next(at)) {
            const Slot& slot = slots_[at];
            if (slot.row == kEmpty || (slot.hash == hash && rows_[slot.row].key == key)) return at;
        }
    }

    // Secret, since a tenant chooses the tokens that keys are made from.
    const uint64_t seed_ = std::random_device()();
    std::deque<Location> rows_;
    std::vector<Slot> slots_ = std::vector<Slot>(16);
};

}  // namespace kvtier
