// kvtier._pages: the books of a pool, a window of chunks at a time. _pages.pyi has the contract.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <unordered_map>

#include "allocator.h"
#include "slots.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvtier::pages;

namespace {

using Ranges = std::vector<std::pair<int, uint64_t>>;

constexpr int kAnyNode = -1;

struct Pool : Allocator {
    Pool(const Ranges& ranges, nb::object on_release)
        : Allocator(ranges), on_release(std::move(on_release)) {}

    void release_and_tell(const std::vector<Pages*>& chunks) {
        if (chunks.empty()) return;
        release(chunks);
        if (!on_release.is_none()) on_release();
    }

    nb::object on_release;
};

// One that is never released keeps its pages for good: a read that hangs may yet write to them.
struct PageRef {
    std::shared_ptr<Pool> pool;
    std::vector<Pages*> chunks;

    PageRef another(std::vector<Pages*> some) const {
        if (chunks.empty()) throw std::runtime_error("a released reference can't be shared");
        for (Pages* pages : some) ++pages->references;
        return {pool, std::move(some)};
    }

    void release() {
        if (pool) pool->release_and_tell(std::exchange(chunks, {}));
    }

    nb::list runs() const {
        std::vector<Run> joined;
        for (const Pages* pages : chunks) {
            pages->each_run([&](Run run) {
                if (!joined.empty() && joined.back().offset + joined.back().size == run.offset) {
                    joined.back().size += run.size;
                } else {
                    joined.push_back(run);
                }
            });
        }
        nb::list found;
        for (Run run : joined) found.append(nb::make_tuple(run.offset, run.size));
        return found;
    }

    nb::list cut(nb::handle memory) const {
        nb::list found;
        for (const Pages* pages : chunks) {
            nb::list views;
            pages->each_run([&](Run run) {
                views.append(memory[nb::slice(run.offset, run.offset + run.size)]);
            });
            found.append(views);
        }
        return found;
    }

    nb::bytes encode_slots(uint64_t start, uint64_t tokens, uint64_t first, uint64_t end,
                           std::string_view tier, bool on_gpu) const {
        std::string window, slot, runs;
        for (const Pages* pages : chunks) {
            slot.clear();
            runs.clear();
            pages->each_run([&](Run run) {
                put_varint(runs, run.offset);
                put_varint(runs, run.size);
            });
            put_number(slot, kStart, start);
            put_number(slot, kTokens, tokens);
            put_number(slot, kFirst, std::max(first, start));
            put_number(slot, kEnd, std::min(end, start + tokens));
            put_bytes(slot, kRuns, runs);
            put_bytes(slot, kTier, tier);
            put_number(slot, kOnGpu, on_gpu);
            put_bytes(window, kSlots, slot);
            start += tokens;
        }
        return nb::bytes(window.data(), window.size());
    }
};

struct PageAllocator {
    std::shared_ptr<Pool> pool;
};

using Key = std::array<char, 32>;

struct KeyHash {
    size_t operator()(const Key& key) const noexcept {
        return std::hash<std::string_view>()({key.data(), key.size()});
    }
};

Key key_of(nb::handle object) {
    Key key;
    if (!PyBytes_Check(object.ptr()) || PyBytes_GET_SIZE(object.ptr()) != Py_ssize_t{sizeof key}) {
        throw nb::value_error("a chunk's key is 32 bytes");
    }
    std::memcpy(key.data(), PyBytes_AS_STRING(object.ptr()), key.size());
    return key;
}

// A map for each first byte, since one would stop the daemon whenever it grew.
struct PageTable {
    using Shard = std::unordered_map<Key, Pages*, KeyHash>;

    Shard& shard(const Key& key) { return shards[static_cast<uint8_t>(key[0])]; }

    Pages* find(nb::handle object) {
        Key key = key_of(object);
        auto found = shard(key).find(key);
        return found == shard(key).end() ? nullptr : found->second;
    }

    void put(const nb::list& keys, const PageRef& pages) {
        if (pages.pool != pool || pages.chunks.size() != keys.size()) {
            throw nb::value_error("these are not the pages of so many chunks in this pool");
        }
        for (size_t at = 0; at < keys.size(); ++at) {
            Key key = key_of(keys[at]);
            if (shard(key).emplace(key, pages.chunks[at]).second) ++pages.chunks[at]->references;
        }
    }

    std::optional<PageRef> pin(const nb::list& keys) {
        std::vector<Pages*> chunks;
        for (nb::handle key : keys) {
            Pages* pages = find(key);
            if (!pages) break;
            chunks.push_back(pages);
        }
        if (chunks.empty()) return std::nullopt;
        for (Pages* pages : chunks) ++pages->references;
        return PageRef{pool, std::move(chunks)};
    }

    size_t count_idle(const nb::list& keys) {
        size_t count = 0;
        for (; count < keys.size(); ++count) {
            Pages* pages = find(keys[keys.size() - 1 - count]);
            if (!pages || pages->references > 1) break;
        }
        return count;
    }

    void remove(const nb::list& keys) {
        std::vector<Pages*> chunks;
        for (nb::handle object : keys) {
            Key key = key_of(object);
            if (auto entry = shard(key).extract(key)) chunks.push_back(entry.mapped());
        }
        pool->release_and_tell(chunks);
    }

    std::shared_ptr<Pool> pool;
    std::vector<Shard> shards{256};
};

void make_allocator(PageAllocator* self, uint64_t size, nb::object on_release, Ranges parts) {
    size -= size % kPageBytes;
    if (parts.empty()) parts = {{kAnyNode, size}};
    uint64_t left = size;
    for (auto [node, part] : parts) {
        if (part % kPageBytes || part > left) throw nb::value_error("the parts don't fit the pool");
        left -= part;
    }
    if (left) throw nb::value_error("the parts don't fill the pool");
    new (self) PageAllocator{std::make_shared<Pool>(parts, std::move(on_release))};
}

std::optional<PageRef> allocate(PageAllocator& self, uint64_t size, std::vector<int> nodes,
                                uint64_t count) {
    if (!size) throw nb::value_error("a chunk has at least one byte");
    if (size > self.pool->capacity_bytes) return std::nullopt;
    if (nodes.empty()) nodes = {kAnyNode};
    auto chunks = self.pool->allocate(size, count, nodes);
    if (chunks.empty()) return std::nullopt;
    return PageRef{self.pool, std::move(chunks)};
}

}  // namespace

NB_MODULE(_pages, module) {
    nb::set_leak_warnings(false);
    module.attr("PAGE_BYTES") = kPageBytes;

    nb::class_<PageRef>(module, "PageRef")
        .def(nb::init<>())
        .def_prop_ro("chunks", [](const PageRef& self) { return self.chunks.size(); })
        .def_prop_ro("runs", &PageRef::runs)
        .def("share", [](const PageRef& self) { return self.another(self.chunks); })
        .def("select",
             [](const PageRef& self, const std::vector<size_t>& places) {
                 std::vector<Pages*> some;
                 for (size_t place : places) some.push_back(self.chunks.at(place));
                 return self.another(std::move(some));
             })
        .def_static("join",
                    [](const nb::list& parts) {
                        if (!parts.size()) throw nb::value_error("there is nothing to join");
                        const auto& first = nb::cast<const PageRef&>(parts[0]);
                        std::vector<Pages*> all;
                        for (nb::handle object : parts) {
                            const auto& part = nb::cast<const PageRef&>(object);
                            if (part.pool != first.pool) throw nb::value_error("pools differ");
                            all.insert(all.end(), part.chunks.begin(), part.chunks.end());
                        }
                        return first.another(std::move(all));
                    })
        .def("cut", &PageRef::cut)
        .def("encode_slots", &PageRef::encode_slots)
        .def("release", &PageRef::release)
        .def("__enter__", [](nb::object self) { return self; })
        .def("__exit__", [](PageRef& self, nb::args) { self.release(); });

    nb::class_<PageAllocator>(module, "PageAllocator")
        .def("__init__", &make_allocator, "size_bytes"_a, "on_release"_a = nb::none(),
             "parts"_a = Ranges())
        .def("allocate", &allocate, "size_bytes"_a, "nodes"_a = nb::tuple(), "count"_a = 1)
        .def_prop_ro("capacity_bytes",
                     [](const PageAllocator& self) { return self.pool->capacity_bytes; })
        .def_prop_ro("free_bytes",
                     [](const PageAllocator& self) { return self.pool->free_bytes(); })
        .def_prop_ro("free_bytes_by_node", [](const PageAllocator& self) {
            nb::dict found;
            for (const Part& part : self.pool->parts) found[nb::int_(part.node)] = part.free_bytes;
            return found;
        });

    nb::class_<PageTable>(module, "PageTable")
        .def("__init__",
             [](PageTable* self, const PageAllocator& of) { new (self) PageTable{of.pool}; })
        .def("put", &PageTable::put)
        .def("pin", &PageTable::pin)
        .def("count_idle", &PageTable::count_idle)
        .def("delete", &PageTable::remove)
        .def("keys_from",
             [](const PageTable& self, uint8_t first_byte) {
                 nb::list keys;
                 for (const auto& [key, pages] : self.shards[first_byte]) {
                     keys.append(nb::bytes(key.data(), key.size()));
                 }
                 return keys;
             })
        .def("__len__", [](const PageTable& self) {
            size_t count = 0;
            for (const auto& shard : self.shards) count += shard.size();
            return count;
        });
}
