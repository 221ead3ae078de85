#include "mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "layout.h"
#include "numa.h"

namespace kvtier {
namespace {

constexpr i64 kHugePageBytes = 2 << 20;
// Older C libraries lack these names, and older kernels answer EINVAL.
constexpr int kPopulateWrite = 23, kCollapse = 25;
// Small, because the kernel holds up this process's mmap calls while it faults one in.
constexpr i64 kPopulateBytes = 8 << 20;

// Of huge pages that have been touched at their first byte alone: the bytes that are there.
i64 whole_bytes(char* low, char* high) {
    const i64 page = getpagesize();
    i64 found = 0;
    for (char* at = low; at < high; at += kHugePageBytes) {
        unsigned char resident = 0;
        if (mincore(at + kHugePageBytes - page, page, &resident) == 0 && resident & 1)
            found += kHugePageBytes;
    }
    return found;
}

}  // namespace

Mapping::Mapping(int fd, i64 size) : size_bytes(size), owner_(getpid()) {
    require(size > 0 && size < (1LL << 56), "a mapping's size is out of range");
    // A huge page can be mapped only at an address that is a multiple of its size.
    const i64 room = size + kHugePageBytes, page = getpagesize();
    void* reserved = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) throw std::system_error(errno, std::generic_category());
    char* low = static_cast<char*>(reserved);
    address = low + (-reinterpret_cast<i64>(low) & (kHugePageBytes - 1));
    if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED ||
        madvise(address, size, MADV_DONTFORK)) {
        const int error = errno;
        munmap(reserved, room);
        throw std::system_error(error, std::generic_category());
    }
    char* high = address + (size + page - 1) / page * page;
    if (address > low) munmap(low, address - low);
    if (high < low + room) munmap(high, low + room - high);
    madvise(address, size, MADV_DONTDUMP);
    madvise(address, size, MADV_HUGEPAGE);
}

Mapping::~Mapping() {
    if (mapped()) munmap(address, size_bytes);
}

bool Mapping::mapped() const { return getpid() == owner_; }

char* Mapping::checked(i64 offset, i64 size) const {
    require(mapped(), "the mapping belongs to the parent process");
    require(offset >= 0 && size >= 0 && offset <= size_bytes && size <= size_bytes - offset,
            "the range lies outside the mapping");
    require(offset % kHugePageBytes == 0, "the range starts inside a huge page");
    return address + offset;
}

void Mapping::populate(i64 offset, i64 size) const {
    char* low = checked(offset, size);
    for (i64 at = 0; at < size; at += kPopulateBytes)
        if (madvise(low + at, std::min(kPopulateBytes, size - at), kPopulateWrite)) return;
}

i64 Mapping::take_huge_pages(i64 offset, i64 size) const {
    char *low = checked(offset, size), *high = low + size / kHugePageBytes * kHugePageBytes;
    // Where shmem_enabled allows it, this takes huge pages. Elsewhere it takes a small one of each,
    // around which the kernel can then collapse the rest, on the same node.
    for (char* at = low; at < high; at += kHugePageBytes) madvise(at, 1, kPopulateWrite);
    for (int tries = 0; tries < 2 && whole_bytes(low, high) < high - low; ++tries)
        if (madvise(low, high - low, kCollapse) == 0 || errno != EAGAIN) break;
    return whole_bytes(low, high);
}

void Mapping::refuse_huge_pages() const {
    madvise(checked(0, size_bytes), size_bytes, MADV_NOHUGEPAGE);
}

void Mapping::prefer_node(i64 offset, i64 size, int node) const {
    set_preferred_node(checked(offset, size), size, node);
}

i64 Mapping::bytes_off_node(i64 offset, i64 size, int node) const {
    char* low = checked(offset, size);
    i64 found = 0;
    for (i64 at = 0; at < size; at += kHugePageBytes) {
        // By its last page. The first was taken ahead of the others, when the node still had room.
        const i64 here = std::min(kHugePageBytes, size - at);
        if (node_at(low + at + here - 1) != node) found += here;
    }
    return found;
}

}  // namespace kvtier
