#include "extent_io.h"

#include <limits.h>
#include <sys/mman.h>

#include <cerrno>
#include <future>
#include <map>
#include <new>
#include <optional>

#include "deep_queue.h"

namespace kvtier {
namespace {

// A chunk of more than this is large. It has a call to itself.
constexpr size_t kLargeBytes = 4 << 20;

// The scheduler can act only between two calls. Each is cut into many requests.
constexpr size_t kCallBytes = 8 << 20;
constexpr uint64_t kCallBlocks = kCallBytes / kBlockBytes;

// Aligned memory for headers, and for chunks whose own memory O_DIRECT can't use.
class Scratch {
public:
    ~Scratch() { release(); }

    // Valid until the next call. A thread keeps it, since fresh pages cost as much as the read.
    char* take(size_t size_bytes) {
        if (size_bytes > size_bytes_ || (size_bytes_ > kKeptBytes && size_bytes <= kKeptBytes)) {
            release();
            void* const data = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (data == MAP_FAILED) throw std::bad_alloc();
            // In scattered pages, one call becomes many requests.
            madvise(data, size_bytes, MADV_HUGEPAGE);
            data_ = static_cast<char*>(data);
            size_bytes_ = size_bytes;
        }
        return data_;
    }

private:
    static constexpr size_t kKeptBytes = 2 * kLargeBytes;

    void release() {
        if (data_) munmap(data_, size_bytes_);
        data_ = nullptr;
        size_bytes_ = 0;
    }

    char* data_ = nullptr;
    size_t size_bytes_ = 0;
};

thread_local Scratch scratch;
thread_local DeepQueue deep_queue;

// Calls `visit(data, size_bytes)` for each stretch of the bytes `start..end` of the pieces.
template <class Visit>
void for_range(const std::vector<iovec>& pieces, size_t start, size_t end, Visit visit) {
    size_t at = 0;
    for (const iovec& piece : pieces) {
        const size_t low = std::max(start, at), high = std::min(end, at + piece.iov_len);
        if (low < high) visit(static_cast<char*>(piece.iov_base) + (low - at), high - low);
        at += piece.iov_len;
    }
}

// Gathers stretches that are neighbours on the drive into as few system calls as can be.
class Requests {
public:
    Requests(const ExtentFiles& files, bool is_write) : files_(files), is_write_(is_write) {}

    // For reads of so many bytes in all. It waits until the drive has room for them.
    void take_turn(size_t size_bytes) { turn_.emplace(files_.scheduler, size_bytes); }

    void add(uint64_t block, char* data, uint64_t blocks) {
        while (blocks) {
            const uint64_t in_file = block % files_.file_blocks;
            const bool is_full = vectors_.size() == IOV_MAX || block - first_block_ >= kCallBlocks;
            if (block != end_block_ || !in_file || is_full) finish();
            if (vectors_.empty()) first_block_ = block;
            const uint64_t count = std::min(
                {blocks, files_.file_blocks - in_file, kCallBlocks - (block - first_block_)});
            vectors_.push_back({data, count * kBlockBytes});
            end_block_ = block += count;
            data += count * kBlockBytes;
            blocks -= count;
        }
    }

    // Returns the first errno so far, or 0.
    int finish() {
        if (!vectors_.empty() && !error_) error_ = transfer();
        if (turn_ && !vectors_.empty()) turn_->done((end_block_ - first_block_) * kBlockBytes);
        vectors_.clear();
        return error_;
    }

private:
    int transfer() {
        const size_t file = first_block_ / files_.file_blocks;
        if (file >= files_.fds.size()) return ENODATA;
        if (is_write_) files_.scheduler.wait_for_reads();
        auto [fd, buffered_fd] = files_.fds[file];
        off_t offset = first_block_ % files_.file_blocks * kBlockBytes;
        if (deep_queue.transfer(fd, is_write_, vectors_, offset)) return 0;
        // What is short goes in one call. So does what has failed, which finds the reason.
        for (iovec *at = vectors_.data(), *end = at + vectors_.size(); at < end;) {
            ssize_t moved = (is_write_ ? pwritev : preadv)(fd, at, end - at, offset);
            if (moved == 0) return ENODATA;
            if (moved < 0) {
                // The drive wants a wider alignment, or can't reach this kind of memory.
                const bool is_refused = (errno == EINVAL || errno == EFAULT) && fd != buffered_fd;
                if (!is_refused && errno != EINTR) return errno;
                if (is_refused) fd = buffered_fd;
                continue;
            }
            offset += moved;
            for (; at < end && size_t(moved) >= at->iov_len; ++at) moved -= at->iov_len;
            if (at < end) *at = {static_cast<char*>(at->iov_base) + moved, at->iov_len - moved};
        }
        return 0;
    }

    const ExtentFiles& files_;
    const bool is_write_;
    std::optional<Scheduler::Turn> turn_;
    std::vector<iovec> vectors_;
    uint64_t first_block_ = 0, end_block_ = 0;
    int error_ = 0;
};

// A chunk as the blocks that the drive sees: its header, and then its body.
class Blocks {
public:
    explicit Blocks(const ChunkIo& chunk)
        : chunk_(chunk),
          tail_bytes_(chunk.location.stored_bytes % kBlockBytes),
          body_bytes_(chunk.location.stored_bytes - tail_bytes_),
          header_bytes_(chunk.location.blocks() * kBlockBytes - body_bytes_),
          is_staged_(chunk.pieces.empty()) {
        for_range(chunk.pieces, 0, body_bytes_, [&](char* data, size_t size_bytes) {
            is_staged_ |= (reinterpret_cast<uintptr_t>(data) | size_bytes) % kBlockBytes != 0;
        });
    }

    size_t scratch_bytes() const { return header_bytes_ + (is_staged_ ? body_bytes_ : 0); }
    void place(char* memory) { header_ = memory; }

    // Asks for the chunk's bytes `start..start + size_bytes`, counted from its header.
    void add_range(Requests& requests, size_t start, char* data, size_t size_bytes) {
        if (start < extent_start_) extent_ = extent_start_ = 0;
        while (size_bytes) {
            const Extent& extent = chunk_.extents[extent_];
            const size_t offset = start - extent_start_, extent_bytes = extent.blocks * kBlockBytes;
            if (offset >= extent_bytes) {
                extent_start_ += extent_bytes;
                ++extent_;
                continue;
            }
            const size_t taken = std::min(size_bytes, extent_bytes - offset);
            requests.add(extent.first_block + offset / kBlockBytes, data, taken / kBlockBytes);
            start += taken, data += taken, size_bytes -= taken;
        }
    }

    void add_header(Requests& requests) { add_range(requests, 0, header_, header_bytes_); }

    void add_body(Requests& requests) {
        size_t start = header_bytes_;
        for_body([&](char* data, size_t size_bytes) {
            add_range(requests, start, data, size_bytes);
            start += size_bytes;
        });
    }

    void add_to(Requests& requests) {
        add_header(requests);
        add_body(requests);
    }

    // Reads the chunk through a window, so that a check needs no memory of the chunk's size.
    int check(const ExtentFiles& files) {
        place(scratch.take(header_bytes_ + kLargeBytes));
        char* const window = header_ + header_bytes_;
        Hash hash = start_hash();
        for (size_t at = 0; at < body_bytes_; at += kLargeBytes) {
            const size_t size_bytes = std::min(kLargeBytes, body_bytes_ - at);
            Requests requests(files, false);
            requests.take_turn(size_bytes + (at ? 0 : header_bytes_));
            if (!at) add_header(requests);
            add_range(requests, header_bytes_ + at, window, size_bytes);
            if (const int error = requests.finish()) return error;
            hash.add(window, size_bytes);
        }
        return verdict(hash);
    }

    // Reads a large chunk one call at a time, and hashes each call's bytes during the next.
    int read_and_hash(const ExtentFiles& files) {
        Requests requests(files, false);
        requests.take_turn(header_bytes_ + body_bytes_);
        add_header(requests);
        const std::vector<iovec> body =
            is_staged_ ? std::vector<iovec>{{header_ + header_bytes_, body_bytes_}} : chunk_.pieces;
        Hash hash = start_hash();
        std::future<void> hashing;
        for (size_t start = 0, end = kCallBytes - header_bytes_; start < body_bytes_;
             start = end, end += kCallBytes) {
            end = std::min(end, body_bytes_);
            size_t at = header_bytes_ + start;
            for_range(body, start, end, [&](char* data, size_t size_bytes) {
                add_range(requests, at, data, size_bytes);
                at += size_bytes;
            });
            if (const int error = requests.finish()) return error;
            if (hashing.valid()) hashing.get();
            const auto add = [&](char* data, size_t size_bytes) { hash.add(data, size_bytes); };
            if (end == body_bytes_) for_range(body, start, end, add);
            else hashing = std::async([=, &body] { for_range(body, start, end, add); });
        }
        return verdict(hash);
    }

    // Copies what the drive does not move itself, into the caller's memory or out of it.
    void copy(bool to_caller) const {
        char* ours;
        const auto move = [&](char* theirs, size_t size_bytes) {
            std::memcpy(to_caller ? theirs : ours, to_caller ? ours : theirs, size_bytes);
            ours += size_bytes;
        };
        ours = tail();
        for_range(chunk_.pieces, body_bytes_, body_bytes_ + tail_bytes_, move);
        if (is_staged_) for_range(chunk_.pieces, 0, body_bytes_, move);
    }

    uint64_t checksum() const {
        Hash hash = start_hash();
        for_body([&](char* data, size_t size_bytes) { hash.add(data, size_bytes); });
        return hash.add(tail(), tail_bytes_).digest();
    }

    // A list of extents that does not fit is cut short. Only the index then knows the chunk.
    void describe(const Record& record) const {
        const size_t room_bytes = std::min(header_bytes_ - tail_bytes_, kBlockBytes) - sizeof record;
        std::memset(header_, 0, header_bytes_ - tail_bytes_);
        std::memcpy(header_, &record, sizeof record);
        std::memcpy(header_ + sizeof record, chunk_.extents.data(),
                    std::min(room_bytes, chunk_.extents.size() * sizeof(Extent)));
    }

private:
    template <class Visit>
    void for_body(Visit visit) const {
        if (is_staged_) visit(header_ + header_bytes_, body_bytes_);
        else for_range(chunk_.pieces, 0, body_bytes_, visit);
    }

    Hash start_hash() const { return Hash().add(&chunk_.location.key, sizeof(Key)); }
    int verdict(Hash& of_body) const {
        return of_body.add(tail(), tail_bytes_).digest() == chunk_.location.checksum ? 0 : EBADMSG;
    }
    char* tail() const { return header_ + header_bytes_ - tail_bytes_; }

    const ChunkIo& chunk_;
    const size_t tail_bytes_, body_bytes_, header_bytes_;
    bool is_staged_;
    char* header_ = nullptr;
    size_t extent_ = 0, extent_start_ = 0;  // Where the last range ended.
};

std::vector<Blocks> lay_out(const std::vector<ChunkIo>& chunks) {
    std::vector<Blocks> all(chunks.begin(), chunks.end());
    size_t size_bytes = 0;
    for (const Blocks& blocks : all) size_bytes += blocks.scratch_bytes();
    char* memory = scratch.take(size_bytes);
    for (Blocks& blocks : all) {
        blocks.place(memory);
        memory += blocks.scratch_bytes();
    }
    return all;
}

// Single blocks that lie apart, each with its memory. The drive gets many at a time.
int move_blocks(const ExtentFiles& files, bool is_write,
                const std::vector<std::pair<uint64_t, char*>>& blocks) {
    std::map<size_t, std::vector<std::pair<iovec, off_t>>> by_file;
    for (const auto& [block, data] : blocks)
        by_file[block / files.file_blocks].emplace_back(iovec{data, kBlockBytes},
                                                        block % files.file_blocks * kBlockBytes);
    if (is_write) files.scheduler.wait_for_reads();
    bool is_done = true;
    for (const auto& [file, pieces] : by_file)
        is_done = is_done && file < files.fds.size() &&
                  deep_queue.scatter(files.fds[file].first, is_write, pieces);
    if (is_done) return 0;
    Requests requests(files, is_write);
    for (const auto& [block, data] : blocks) requests.add(block, data, 1);
    return requests.finish();
}

bool is_large(const std::vector<ChunkIo>& chunks) {
    return chunks.size() == 1 && chunks[0].location.stored_bytes > kLargeBytes;
}

}  // namespace

std::vector<int> read_chunks(const ExtentFiles& files, const std::vector<ChunkIo>& chunks) {
    if (is_large(chunks) && chunks[0].pieces.empty()) return {Blocks(chunks[0]).check(files)};
    std::vector<Blocks> all = lay_out(chunks);
    if (is_large(chunks)) {
        const int error = all[0].read_and_hash(files);
        if (!error) all[0].copy(true);
        return {error};
    }
    size_t size_bytes = 0;
    for (const ChunkIo& chunk : chunks) size_bytes += chunk.location.blocks() * kBlockBytes;
    Requests together(files, false);
    together.take_turn(size_bytes);
    for (Blocks& blocks : all) blocks.add_to(together);
    std::vector<int> errors(all.size(), together.finish());
    for (size_t at = 0; at < all.size(); ++at) {
        if (errors[at] && all.size() > 1) {
            // A bad sector must not cost the chunks beside it.
            Requests alone(files, false);
            all[at].add_to(alone);
            errors[at] = alone.finish();
        }
        if (errors[at]) continue;
        if (all[at].checksum() == chunks[at].location.checksum) all[at].copy(true);
        else errors[at] = EBADMSG;
    }
    return errors;
}

int write_chunks(const ExtentFiles& files, const std::vector<ChunkIo>& chunks, Record* records,
                 uint64_t seed, const std::atomic<bool>& is_abandoned) {
    std::vector<Blocks> all = lay_out(chunks);
    Requests requests(files, true);
    for (Blocks& blocks : all) {
        blocks.copy(false);
        std::future<uint64_t> checksum;
        if (is_large(chunks)) {
            // Only the header needs the checksum, so the drive does not wait for it.
            checksum = std::async([&] { return blocks.checksum(); });
            blocks.add_body(requests);
            requests.finish();
        }
        records->location.checksum = checksum.valid() ? checksum.get() : blocks.checksum();
        if (is_abandoned) return ETIMEDOUT;
        Record header = *records++;
        header.seal = header.compute_seal(seed);
        blocks.describe(header);
        if (is_large(chunks)) blocks.add_header(requests);
        else blocks.add_to(requests);
    }
    return requests.finish();
}

int wipe_headers(const ExtentFiles& files, const std::vector<Location>& chunks) {
    char* const blocks = scratch.take(chunks.size() * kBlockBytes);
    std::memset(blocks, 0, chunks.size() * kBlockBytes);
    std::vector<std::pair<uint64_t, char*>> headers, with_bytes;
    for (size_t at = 0; at < chunks.size(); ++at) {
        headers.emplace_back(chunks[at].first_block, blocks + at * kBlockBytes);
        if (chunks[at].stored_bytes % kBlockBytes) with_bytes.push_back(headers.back());
    }
    move_blocks(files, false, with_bytes);  // A block that can't be read is wiped all the same.
    for (const auto& [block, data] : headers) std::memset(data, 0, sizeof(Record));
    return move_blocks(files, true, headers);
}

}  // namespace kvtier
