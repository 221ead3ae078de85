// Cuts a pool into pages, and counts the references to each chunk's. For one thread.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace kvtier::pages {

constexpr uint64_t kPageBytes = 16 * 1024;

inline uint64_t whole_pages(uint64_t size) {
    return (size + kPageBytes - 1) / kPageBytes * kPageBytes;
}

struct Run {
    uint64_t offset, size;
};

// One chunk's pages. Most are one run, which then costs no allocation.
struct Pages {
    Run first{0, 0};
    std::vector<Run> more;
    uint32_t references = 0;

    void append(Run run) {
        if (first.size) {
            more.push_back(run);
        } else {
            first = run;
        }
    }

    template <typename Visit>
    void each_run(Visit visit) const {
        visit(first);
        for (Run run : more) visit(run);
    }
};

// The free pages of one NUMA node's range.
class Part {
public:
    Part(int node, uint64_t offset, uint64_t size) : node(node), end(offset + size) {
        if (size) add({offset, size});
    }

    // Up to `count` times `size` from the smallest run that has `size`, or else the longest run.
    Run take(uint64_t size, uint64_t count) {
        auto best = by_size_.lower_bound({size, 0});
        if (best == by_size_.end()) --best;
        auto [free, offset] = *best;
        uint64_t taken = free < size ? free : std::min(count, free / size) * size;
        remove(by_offset_.find(offset));
        if (taken < free) add({offset + taken, free - taken});
        return {offset, taken};
    }

    uint64_t longest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

    void give_back(Run run) {
        auto after = by_offset_.lower_bound(run.offset);
        if (after != by_offset_.begin()) {
            auto before = std::prev(after);
            if (before->first + before->second == run.offset) {
                run = {before->first, before->second + run.size};
                remove(before);
            }
        }
        if (after != by_offset_.end() && after->first == run.offset + run.size) {
            run.size += after->second;
            remove(after);
        }
        add(run);
    }

    const int node;
    const uint64_t end;
    uint64_t free_bytes = 0;

private:
    void add(Run run) {
        by_offset_.emplace(run.offset, run.size);
        by_size_.emplace(run.size, run.offset);
        free_bytes += run.size;
    }

    void remove(std::map<uint64_t, uint64_t>::iterator run) {
        by_size_.erase({run->second, run->first});
        free_bytes -= run->second;
        by_offset_.erase(run);
    }

    std::map<uint64_t, uint64_t> by_offset_;
    std::set<std::pair<uint64_t, uint64_t>> by_size_;
};

// Best fit, so a chunk is one run wherever one is long enough.
class Allocator {
public:
    // Consecutive ranges, each a node and a whole number of pages.
    explicit Allocator(const std::vector<std::pair<int, uint64_t>>& ranges) {
        for (auto [node, size] : ranges) {
            parts.emplace_back(node, capacity_bytes, size);
            capacity_bytes += size;
        }
    }

    uint64_t free_bytes() const {
        uint64_t total = 0;
        for (const Part& part : parts) total += part.free_bytes;
        return total;
    }

    // As many of `count` chunks as fit, each with one reference. Each of `nodes` gets an equal
    // stripe of each chunk, in order.
    std::vector<Pages*> allocate(uint64_t size, uint64_t count, const std::vector<int>& nodes) {
        uint64_t footprint = whole_pages(size);
        count = std::min(count, free_bytes() / footprint);
        bool is_striped = !std::equal(nodes.begin() + 1, nodes.end(), nodes.begin());
        std::vector<Pages*> chunks;
        chunks.reserve(count);
        while (chunks.size() < count) {
            Part& part = choose(nodes[0]);
            if (is_striped || part.longest() < footprint) {
                chunks.push_back(scattered(size, nodes));
                continue;
            }
            Run run = part.take(footprint, count - chunks.size());
            for (uint64_t at = 0; at < run.size; at += footprint) {
                chunks.push_back(fresh());
                chunks.back()->append({run.offset + at, size});
            }
        }
        return chunks;
    }

    // Takes one reference from each.
    void release(const std::vector<Pages*>& chunks) {
        Run joined{0, 0};
        auto free = [&](Run run) {
            if (run.offset != joined.offset + joined.size) {
                give_back(joined);
                joined = {run.offset, 0};
            }
            joined.size += whole_pages(run.size);
        };
        for (Pages* pages : chunks) {
            if (--pages->references) continue;
            pages->each_run(free);
            *pages = Pages();
            spare_.push_back(pages);
        }
        give_back(joined);
    }

    std::deque<Part> parts;
    uint64_t capacity_bytes = 0;

private:
    // The node's own part while it has pages, and otherwise the emptiest.
    Part& choose(int node) {
        auto rank = [node](const Part& part) {
            return std::pair(part.node == node && part.free_bytes, part.free_bytes);
        };
        return *std::max_element(parts.begin(), parts.end(),
                                 [&](const Part& a, const Part& b) { return rank(a) < rank(b); });
    }

    Pages* fresh() {
        if (spare_.empty()) spare_.push_back(&all_.emplace_back());
        Pages* pages = spare_.back();
        spare_.pop_back();
        pages->references = 1;
        return pages;
    }

    Pages* scattered(uint64_t size, const std::vector<int>& nodes) {
        Pages* pages = fresh();
        uint64_t done = 0;
        for (size_t at = 1; at <= nodes.size(); ++at) {
            if (at < nodes.size() && nodes[at] == nodes[at - 1]) continue;
            for (uint64_t end = whole_pages(size * at / nodes.size()); done < end;) {
                Run run = choose(nodes[at - 1]).take(end - done, 1);
                pages->append({run.offset, std::min(run.size, size - done)});
                done += run.size;
            }
        }
        return pages;
    }

    void give_back(Run run) {
        for (Part& part : parts) {
            if (!run.size || run.offset >= part.end) continue;
            uint64_t here = std::min(run.size, part.end - run.offset);
            part.give_back({run.offset, here});
            run = {run.offset + here, run.size - here};
        }
    }

    std::deque<Pages> all_;
    std::vector<Pages*> spare_;
};

}  // namespace kvtier::pages
