// The order of one drive's requests: reads one after another, and writes behind them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace kvtier {

class Scheduler {
public:
    // Enough to keep a drive busy. Given more, it serves all reads together and ends them together,
    // and then idles while they are hashed.
    static constexpr size_t kQueueBytes = 32 << 20;

    // A read's share of the drive's queue. Reads get theirs in the order in which they ask.
    class Turn {
    public:
        Turn(Scheduler& owner, size_t size_bytes) : owner_(owner), size_bytes_(size_bytes) {
            std::unique_lock lock(owner.mutex_);
            const size_t ticket = owner.tickets_++;
            owner.changed_.wait(
                lock, [&] { return ticket == owner.admitted_ && owner.reading_bytes_ < kQueueBytes; });
            ++owner.admitted_;
            owner.reading_bytes_ += size_bytes;
            owner.changed_.notify_all();
        }
        ~Turn() { done(size_bytes_); }

        void done(size_t size_bytes) {
            const std::lock_guard lock(owner_.mutex_);
            owner_.reading_bytes_ -= size_bytes;
            size_bytes_ -= size_bytes;
            owner_.changed_.notify_all();
        }

    private:
        Scheduler& owner_;
        size_t size_bytes_;
    };

    // Writes wait for reads only until this time is over, so that they are never starved.
    void favour_reads(double seconds) {
        const std::lock_guard lock(mutex_);
        favoured_until_ = Clock::now() + std::chrono::microseconds(int64_t(seconds * 1e6));
    }

    void wait_for_reads() {
        std::unique_lock lock(mutex_);
        const auto until = favoured_until_;
        changed_.wait_until(lock, until, [&] { return !reading_bytes_ && admitted_ == tickets_; });
    }

private:
    using Clock = std::chrono::steady_clock;

    std::mutex mutex_;
    std::condition_variable changed_;
    size_t tickets_ = 0, admitted_ = 0, reading_bytes_ = 0;
    Clock::time_point favoured_until_;
};

}  // namespace kvtier
