// kvtier._filter: a counting Bloom filter over hashes, in memory that the caller provides.
#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <cstring>

namespace nb = nanobind;

namespace {

constexpr size_t kLineBytes = 64;
// A counter that gets here has lost count, and stays.
constexpr uint8_t kSaturated = UINT8_MAX;

class Counters {
public:
    Counters(nb::handle memory, int flags) {
        if (PyObject_GetBuffer(memory.ptr(), &buffer_, flags)) throw nb::python_error();
    }
    ~Counters() { PyBuffer_Release(&buffer_); }
    Counters(const Counters&) = delete;

    // Both lie in one cache line, each in its own half.
    std::array<volatile uint8_t*, 2> of(nb::handle key) const {
        const auto bytes = nb::cast<nb::bytes>(key);
        const size_t lines = size_t(buffer_.len) / kLineBytes;
        uint64_t hash;
        if (bytes.size() < sizeof hash || !lines)
            throw nb::value_error("a key needs 8 bytes, and the filter 64");
        std::memcpy(&hash, bytes.c_str(), sizeof hash);
        auto* line = static_cast<uint8_t*>(buffer_.buf) + (hash >> 16) % lines * kLineBytes;
        return {line + (hash & 31), line + 32 + (hash >> 8 & 31)};
    }

private:
    Py_buffer buffer_;
};

void count(nb::handle memory, nb::list keys, int step) {
    const Counters counters(memory, PyBUF_WRITABLE);
    for (nb::handle key : keys) __builtin_prefetch(const_cast<uint8_t*>(counters.of(key)[0]), 1);
    for (nb::handle key : keys)
        for (volatile uint8_t* counter : counters.of(key))
            if (const int held = *counter; held != kSaturated && held + step >= 0)
                *counter = uint8_t(held + step);
}

bool has_any(nb::handle memory, nb::list keys) {
    const Counters counters(memory, PyBUF_SIMPLE);
    for (nb::handle key : keys)
        if (const auto [first, second] = counters.of(key); *first && *second) return true;
    return false;
}

}  // namespace

NB_MODULE(_filter, module) {
    module.def("add", [](nb::handle memory, nb::list keys) { count(memory, keys, 1); });
    module.def("remove", [](nb::handle memory, nb::list keys) { count(memory, keys, -1); });
    module.def("has_any", &has_any);
}
