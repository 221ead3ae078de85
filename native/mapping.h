// A shared mapping of a file, which a forked child does not inherit.
#pragma once

#include <sys/types.h>

#include "piece.h"

namespace kvtier {

class Mapping {
public:
    Mapping(int fd, i64 size_bytes);
    ~Mapping();
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;

    // False in a forked child, where the addresses mean nothing.
    bool mapped() const;

    // A range starts at a multiple of 2 MiB.

    // Leaves every byte as it is, also while others write. It is only advice.
    void populate(i64 offset_bytes, i64 size_bytes) const;
    // Backs an untouched range with huge pages, as far as the system has them. Returns their bytes.
    i64 take_huge_pages(i64 offset_bytes, i64 size_bytes) const;
    void refuse_huge_pages() const;
    void prefer_node(i64 offset_bytes, i64 size_bytes, int node) const;
    i64 bytes_off_node(i64 offset_bytes, i64 size_bytes, int node) const;

    char* address;
    i64 size_bytes;

private:
    char* checked(i64 offset_bytes, i64 size_bytes) const;

    pid_t owner_;
};

}  // namespace kvtier
