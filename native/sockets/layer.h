// What stands between a caller's bytes and a non-blocking socket.
#pragma once

#include <poll.h>
#include <sys/types.h>
#include <sys/uio.h>

namespace kvtier {

// No call blocks. Each takes the socket anew, so a closed one's number is never used again.
class Layer {
public:
    virtual ~Layer() = default;

    // As sendmsg and recvmsg. What `send` does not count must be offered again, unchanged.
    virtual ssize_t send(int fd, const iovec* vectors, size_t count) = 0;
    virtual ssize_t receive(int fd, const iovec* vectors, size_t count) = 0;

    // Whether `receive` has something to look at that the kernel will not announce again.
    virtual bool has_buffered() = 0;
    // The poll events that a blocked `send` waits for.
    virtual short send_events() { return POLLOUT; }
};

}  // namespace kvtier
