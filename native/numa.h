// The kernel's calls for NUMA. Each function throws std::system_error where they are forbidden.
#pragma once

#include <sched.h>

#include <vector>

#include "piece.h"

namespace kvtier {

// The nodes that the calling thread's memory policy names.
std::vector<int> policy_nodes();

// New pages of the range come from `node`, and from others once it is full.
void set_preferred_node(char* address, i64 size_bytes, int node);

int node_at(char* address);

// Keeps the calling thread, and those that it starts, on some CPUs. It is only advice, and with
// no CPUs it does nothing.
class ScopedAffinity {
public:
    explicit ScopedAffinity(const std::vector<int>& cpus);
    ~ScopedAffinity();
    ScopedAffinity(const ScopedAffinity&) = delete;
    ScopedAffinity& operator=(const ScopedAffinity&) = delete;

private:
    cpu_set_t before_;
    bool is_set_ = false;
};

}  // namespace kvtier
