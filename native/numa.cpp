#include "numa.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "layout.h"

namespace kvtier {
namespace {

// From linux/mempolicy.h, whose older versions lack some.
constexpr long kPreferred = 1, kPreferredMany = 5, kNodeOfAddress = 1 | 2;
constexpr int kMaxNodes = 1024, kWordBits = 8 * sizeof(long);
// The kernel reads one bit less than it is told.
constexpr long kMaskBits = kMaxNodes + 1;

using NodeMask = unsigned long[kMaxNodes / kWordBits];

void check(long result) {
    if (result < 0) throw std::system_error(errno, std::generic_category());
}

}  // namespace

std::vector<int> policy_nodes() {
    NodeMask mask = {};
    check(syscall(SYS_get_mempolicy, nullptr, mask, kMaskBits, nullptr, 0L));
    std::vector<int> nodes;
    for (int node = 0; node < kMaxNodes; ++node)
        if (mask[node / kWordBits] >> node % kWordBits & 1) nodes.push_back(node);
    return nodes;
}

void set_preferred_node(char* address, i64 size_bytes, int node) {
    require(0 <= node && node < kMaxNodes, "there is no such NUMA node");
    NodeMask mask = {};
    mask[node / kWordBits] = 1UL << node % kWordBits;
    // A binding would have the kernel kill a process when the node is full. Of the two preferences,
    // only the one since Linux 5.15 has the node drop its page cache to make room.
    if (syscall(SYS_mbind, address, size_bytes, kPreferredMany, mask, kMaskBits, 0L) < 0)
        check(syscall(SYS_mbind, address, size_bytes, kPreferred, mask, kMaskBits, 0L));
}

int node_at(char* address) {
    int node = 0;
    check(syscall(SYS_get_mempolicy, &node, nullptr, 0L, address, kNodeOfAddress));
    return node;
}

ScopedAffinity::ScopedAffinity(const std::vector<int>& cpus) {
    if (cpus.empty() || sched_getaffinity(0, sizeof before_, &before_)) return;
    cpu_set_t wanted;
    CPU_ZERO(&wanted);
    for (int cpu : cpus)
        if (0 <= cpu && cpu < CPU_SETSIZE) CPU_SET(cpu, &wanted);
    is_set_ = sched_setaffinity(0, sizeof wanted, &wanted) == 0;
}

ScopedAffinity::~ScopedAffinity() {
    if (is_set_) sched_setaffinity(0, sizeof before_, &before_);
}

}  // namespace kvtier
