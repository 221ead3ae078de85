// Many short reads or writes, all under way at once, through Linux's AIO.
#pragma once

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <utility>
#include <vector>

namespace kvtier {

class DeepQueue {
public:
    // The kernel would cut a long call into requests of a megabyte or more. These are faster.
    static constexpr size_t kRequestBytes = 256 << 10;
    static constexpr long kDepth = 32;

    ~DeepQueue() {
        if (context_) syscall(SYS_io_destroy, context_);
    }

    // Says whether every byte was moved. Either way, no request is under way afterwards.
    bool transfer(int fd, bool is_write, const std::vector<iovec>& vectors, off_t offset) {
        cut(vectors);
        return run(fd, is_write, offset);
    }

    // As `transfer`, for short pieces that each have an offset of their own.
    bool scatter(int fd, bool is_write, const std::vector<std::pair<iovec, off_t>>& pieces) {
        pieces_.clear();
        requests_.clear();
        for (const auto& [piece, offset] : pieces) {
            begin_request(offset);
            add_piece(piece);
        }
        return run(fd, is_write, 0);
    }

private:
    bool run(int fd, bool is_write, off_t offset) {
        if (requests_.size() < 2 || !is_open()) return false;
        std::vector<iocb*> waiting;
        for (iocb& request : requests_) {
            request.aio_fildes = fd;
            request.aio_lio_opcode = is_write ? IOCB_CMD_PWRITEV : IOCB_CMD_PREADV;
            request.aio_buf = reinterpret_cast<uintptr_t>(&pieces_[request.aio_buf]);
            request.aio_offset += offset;
            waiting.push_back(&request);
        }
        const long total = waiting.size();
        bool is_whole = true;
        for (long sent = 0, running = 0; running || (is_whole && sent < total);) {
            if (const long room = std::min(kDepth - running, total - sent); is_whole && room) {
                const long taken = syscall(SYS_io_submit, context_, room, &waiting[sent]);
                if (taken > 0) sent += taken, running += taken;
                else is_whole = false;
            }
            io_event events[kDepth];
            const long least = sent < total ? (running + 1) / 2 : running;
            const long ended = syscall(SYS_io_getevents, context_, least, kDepth, events, nullptr);
            if (ended < 0 && errno != EINTR) {
                syscall(SYS_io_destroy, context_);  // It waits for the requests.
                context_ = 0;
                return false;
            }
            for (long at = 0; at < ended; ++at, --running)
                is_whole &= events[at].res == int64_t(events[at].data);
        }
        return is_whole;
    }

    // A sandbox may forbid AIO, and a machine has only so many contexts.
    bool is_open() { return context_ || !syscall(SYS_io_setup, kDepth, &context_); }

    // Each request gets its first piece's number, its pieces' count, and its size as its tag.
    void begin_request(off_t offset) {
        iocb& request = requests_.emplace_back();
        request.aio_buf = pieces_.size();
        request.aio_offset = offset;
    }

    void add_piece(iovec piece) {
        pieces_.push_back(piece);
        ++requests_.back().aio_nbytes;
        requests_.back().aio_data += piece.iov_len;
    }

    void cut(const std::vector<iovec>& vectors) {
        pieces_.clear();
        requests_.clear();
        size_t at = 0;
        for (iovec rest : vectors) {
            while (rest.iov_len) {
                if (at % kRequestBytes == 0) begin_request(at);
                const size_t taken = std::min(rest.iov_len, kRequestBytes - at % kRequestBytes);
                add_piece({rest.iov_base, taken});
                rest = {static_cast<char*>(rest.iov_base) + taken, rest.iov_len - taken};
                at += taken;
            }
        }
    }

    aio_context_t context_ = 0;
    std::vector<iovec> pieces_;
    std::vector<iocb> requests_;
};

}  // namespace kvtier
