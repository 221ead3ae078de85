// Packs a prompt's media as kvtier/core/media.py does, for the lists that need no conversion.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace kvtier {

// -1 unless it is a plain int that fits.
inline long long plain_int(PyObject* number) {
    int overflow;
    return PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;
}

// Empty unless it is plain bytes, or a plain str of ASCII.
inline std::string_view plain_text(PyObject* text) {
    if (PyBytes_CheckExact(text)) return {PyBytes_AS_STRING(text), size_t(PyBytes_GET_SIZE(text))};
    if (PyUnicode_CheckExact(text) && PyUnicode_IS_COMPACT_ASCII(text))
        return {static_cast<const char*>(PyUnicode_DATA(text)), size_t(PyUnicode_GET_LENGTH(text))};
    return {};
}

inline nanobind::object pack_media(nanobind::handle media, uint32_t tokens, size_t max_hash_bytes,
                                   size_t block_items) {
    namespace nb = nanobind;
    const auto is_sequence = [](PyObject* it) { return PyList_Check(it) || PyTuple_Check(it); };
    if (!is_sequence(media.ptr()) || !block_items) return nb::none();
    // Made first, since it may start a collection, and so run code that changes the items.
    nb::list blocks;
    const size_t count = PySequence_Fast_GET_SIZE(media.ptr());
    PyObject** items = PySequence_Fast_ITEMS(media.ptr());
    std::string block;
    long long end = 0;
    for (size_t at = 0; at < count; ++at) {
        if (at + 8 < count) __builtin_prefetch(items[at + 8]);
        if (!is_sequence(items[at]) || PySequence_Fast_GET_SIZE(items[at]) != 3) return nb::none();
        PyObject** fields = PySequence_Fast_ITEMS(items[at]);
        const long long start = plain_int(fields[0]);
        if (start < end) return nb::none();
        end = plain_int(fields[1]);
        const std::string_view hash = plain_text(fields[2]);
        if (end <= start || end > tokens || hash.empty() || hash.size() > max_hash_bytes)
            return nb::none();
        char head[12], *out = head;
        for (const uint32_t word : {uint32_t(start), uint32_t(end), uint32_t(hash.size())})
            for (int byte = 0; byte < 4; ++byte) *out++ = static_cast<char>(word >> 8 * byte);
        block.append(head, sizeof head).append(hash);
        if ((at + 1) % block_items == 0 || at + 1 == count) {
            blocks.append(nb::bytes(block.data(), block.size()));
            block.clear();
        }
    }
    return blocks;
}

// How many of the tuples in `groups` the list starts with. It reads no item, only their addresses.
inline size_t count_same(const nanobind::list& media, const nanobind::tuple& groups) {
    PyObject** items = PySequence_Fast_ITEMS(media.ptr());
    size_t same = 0, left = media.size();
    for (const nanobind::handle group : groups) {
        const size_t size = nanobind::cast<nanobind::tuple>(group).size();
        if (size > left || !std::equal(items, items + size, PySequence_Fast_ITEMS(group.ptr())))
            break;
        items += size, left -= size, ++same;
    }
    return same;
}

}  // namespace kvtier
