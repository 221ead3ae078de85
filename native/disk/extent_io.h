// Moves chunks between memory and a drive's extent files. Nothing here needs the GIL.
//
// A chunk's extents, laid end to end, hold its header and then the whole blocks of its bytes,
// which go straight to and from the caller's memory. The header begins with the record and the
// list of extents, and ends with the bytes that fill no whole block.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <utility>
#include <vector>

#include "record.h"
#include "scheduler.h"

namespace kvtier {

// One range of blocks, cut into files of `file_blocks` each.
struct ExtentFiles {
    std::vector<std::pair<int, int>> fds;  // Of each file, with O_DIRECT and without.
    uint64_t file_blocks;
    Scheduler& scheduler;
};

struct ChunkIo {
    Location location;
    std::vector<Extent> extents;
    std::vector<iovec> pieces;  // Exactly the stored bytes. None, for a read that only checks.
};

// Gives each chunk's errno, or 0. It is EBADMSG for a wrong checksum.
std::vector<int> read_chunks(const ExtentFiles& files, const std::vector<ChunkIo>& chunks);

// Fills in each record's checksum. Headers are sealed with `seed`. Returns an errno, or 0.
// Once `is_abandoned`, the memory may be another chunk's, and no header gets a checksum of it.
int write_chunks(const ExtentFiles& files, const std::vector<ChunkIo>& chunks, Record* records,
                 uint64_t seed, const std::atomic<bool>& is_abandoned);

// Zeroes the record in each chunk's header. The chunks stay readable. Returns an errno, or 0.
int wipe_headers(const ExtentFiles& files, const std::vector<Location>& chunks);

}  // namespace kvtier
