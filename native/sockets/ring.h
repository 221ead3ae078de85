// A Unix socket whose bytes pass through shared memory: one ring for each direction.
//
// The socket carries only notes, of how much one end has put into its ring or taken out of the
// other's. Each end keeps its own positions and checks every note, and the memory holds nothing but
// the bytes. So whatever the other end writes, this one stays inside the rings.
#pragma once

#include <cstdint>
#include <mutex>

#include "layer.h"

namespace kvtier {

class Ring : public Layer {
public:
    // The two ends map the same memory, and differ in `is_first`.
    Ring(char* memory, size_t size_bytes, bool is_first);

    ssize_t send(int fd, const iovec* vectors, size_t count) override;
    ssize_t receive(int fd, const iovec* vectors, size_t count) override;
    bool has_buffered() override;
    short send_events() override;

private:
    ssize_t read_notes(int fd);

    std::mutex mutex_;
    const size_t ring_bytes_, step_bytes_;
    char *const outgoing_, *const incoming_;
    // In the middle of a page, since tensors start near the start of one. See copy_streaming.
    static constexpr uint64_t kStart = 2048;
    // Positions, which never wrap. In the outgoing ring: put in, and known to be taken out.
    uint64_t sent_ = kStart, freed_ = kStart;
    // In the incoming ring: known to be put in, taken out, and told of that.
    uint64_t arrived_ = kStart, received_ = kStart, told_ = kStart;
    char notes_[256];
    size_t notes_bytes_ = 0;
};

}  // namespace kvtier
