// The Python face of the extension. kvtier/_native.pyi describes it, and is kept by hand.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <system_error>

#include "host_copy.h"
#include "mapping.h"
#include "media.h"
#include "numa.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvtier;

namespace {

// Holds an object's memory in place. Needs the GIL at both ends of its life.
struct Buffer : Py_buffer {
    Buffer(nb::handle object, int flags) {
        if (PyObject_GetBuffer(object.ptr(), this, flags)) throw nb::python_error();
    }
    ~Buffer() { PyBuffer_Release(this); }
    Buffer(const Buffer&) = delete;
    i64 address() const { return reinterpret_cast<i64>(buf); }
};

nb::object pack_ids(nb::handle ids) {
    if (!PyList_Check(ids.ptr()) && !PyTuple_Check(ids.ptr()))
        throw nb::type_error("ids must be a list or a tuple");
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(ids.ptr());
    nb::object packed = nb::steal(PyBytes_FromStringAndSize(nullptr, count * 4));
    if (!packed.is_valid()) throw nb::python_error();
    auto* out = reinterpret_cast<unsigned char*>(PyBytes_AS_STRING(packed.ptr()));
    PyObject** items = PySequence_Fast_ITEMS(ids.ptr());
    for (Py_ssize_t at = 0; at < count; ++at) {
        if (at + 16 < count) __builtin_prefetch(items[at + 16]);
        if (!PyLong_CheckExact(items[at])) return nb::none();
        int overflow;
        const long long id = PyLong_AsLongLongAndOverflow(items[at], &overflow);
        if (id < 0 || id > UINT32_MAX) return nb::none();
        for (int byte = 0; byte < 4; ++byte) *out++ = static_cast<unsigned char>(id >> 8 * byte);
    }
    return packed;
}

using PartTuple = std::tuple<i64, i64, i64, const Shape*>;

void make_layout(Layout* self, const std::vector<PartTuple>& tuples, std::vector<Table> tables,
                 i64 blocks, i64 block_tokens) {
    std::vector<Part> parts;
    parts.reserve(tuples.size());
    for (const auto& [layer, address, table, shape] : tuples) {
        require(shape, "a part has no shape");
        parts.push_back({*shape, layer, address, table, 0, 0, 0});
    }
    new (self) Layout(std::move(parts), std::move(tables), blocks, block_tokens);
}

void copy(const Layout& layout, nb::handle pool, const std::vector<SlotTuple>& tuples,
          i64 first_layer, i64 end_layer, bool to_pool, int threads, bool stream, bool portable,
          const std::vector<int>& cpus) {
    const Buffer buffer(pool, to_pool ? PyBUF_WRITABLE : PyBUF_SIMPLE);
    check_layers(layout, first_layer, end_layer);
    const std::vector<Slot> slots = check_slots(layout, tuples, buffer.len);
    nb::gil_scoped_release released;
    const ScopedAffinity affinity(cpus);
    copy_on_host(layout, slots, buffer.address(), first_layer, end_layer,
                 {to_pool, threads, stream, portable});
}

// Pieces for the kernel, in the form that it reads them.
nb::bytes cut(const Layout& layout, const std::vector<Slot>& slots, i64 pool, i64 first_layer,
              i64 end_layer) {
    check_layers(layout, first_layer, end_layer);
    // Reused, since faulting in fresh memory would take longer than the GPU takes to copy.
    static thread_local std::vector<Piece> kept;
    std::vector<Piece>& pieces = kept;
    if (pieces.capacity() > (1 << 16)) pieces = std::vector<Piece>();
    pieces.clear();
    for (const Slot& slot : slots)
        for (i64 at = layout.first_part[first_layer]; at < layout.first_part[end_layer]; ++at)
            cut_part(layout, layout.parts[at], slot, pool,
                     [&](const Piece& piece) { pieces.push_back(piece); });
    return nb::bytes(pieces.data(), pieces.size() * sizeof(Piece));
}

void check_pool(i64 address, i64 size_bytes) {
    require(0 <= address && address < kMaxAddress && 0 <= size_bytes && size_bytes < kMaxAddress,
            "the pool has no memory");
}

nb::bytes cut_direct(const Layout& layout, const std::vector<SlotTuple>& slots, i64 pool,
                     i64 pool_bytes, i64 first_layer, i64 end_layer) {
    check_pool(pool, pool_bytes);
    return cut(layout, check_slots(layout, slots, pool_bytes), pool, first_layer, end_layer);
}

nb::bytes cut_staged(const Layout& layout,
                     const std::vector<std::tuple<SlotTuple, i64, i64>>& slices, i64 staging,
                     i64 staging_bytes, i64 first_layer, i64 end_layer) {
    check_pool(staging, staging_bytes);
    std::vector<Slot> slots;
    i64 offset = 0;
    for (const auto& [tuple, low, high] : slices) {
        require(0 <= low && low <= high && high - low <= staging_bytes - offset,
                "the slices do not fit the staging buffer");
        for (Slot& slot : check_slots(layout, {tuple}, INT64_MAX)) {
            slot.spans = {{low, high, offset}};
            slots.push_back(std::move(slot));
        }
        offset += high - low;
    }
    return cut(layout, slots, staging, first_layer, end_layer);
}

constexpr char kKernelSource[] =
#include "kernel_source.inc"
    ;

int export_mapping(PyObject* self, Py_buffer* view, int flags) {
    const Mapping* mapping = nb::inst_ready(self) ? nb::inst_ptr<Mapping>(self) : nullptr;
    if (!mapping || !mapping->mapped()) {
        PyErr_SetString(PyExc_BufferError, "nothing is mapped in this process");
        return -1;
    }
    return PyBuffer_FillInfo(view, self, mapping->address, mapping->size_bytes, 0, flags);
}

PyType_Slot mapping_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_mapping)},
                               {0, nullptr}};

void translate(const std::exception_ptr& thrown, void*) {
    try {
        std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
        errno = error.code().value();
        PyErr_SetFromErrno(PyExc_OSError);
    }
}

}  // namespace

NB_MODULE(_native, m) {
    // A worker may exit with a view or an arena still referenced by one of its threads.
    nb::set_leak_warnings(false);
    nb::register_exception_translator(translate);
    using released = nb::call_guard<nb::gil_scoped_release>;

    m.def("pack_ids", &pack_ids);
    m.def("pack_media", &pack_media);
    m.def("count_same", &count_same);
    m.def("has_avx2", &has_avx2);
    m.def("policy_nodes", &policy_nodes);
    m.def("address_of", [](nb::handle array) { return Buffer(array, PyBUF_STRIDES).address(); });
    m.def("copy", &copy, "layout"_a, "pool"_a, "slots"_a, "first_layer"_a, "end_layer"_a,
          nb::kw_only(), "to_pool"_a, "threads"_a, "stream"_a, "portable"_a,
          "cpus"_a = std::vector<int>());

    m.def("cut_direct", &cut_direct);
    m.def("cut_staged", &cut_staged);
    m.attr("KERNEL_SOURCE") = static_cast<const char*>(kKernelSource);
    m.attr("PIECE_BYTES") = sizeof(Piece);

    nb::class_<Shape>(m, "Shape")
        .def(nb::init<i64, i64, i64, i64, i64, i64, i64>(), "heads"_a, "blocks"_a, "row_bytes"_a,
             "item_bytes"_a, "head_stride"_a, "block_stride"_a, "item_stride"_a)
        .def_ro("blocks", &Shape::blocks)
        .def_ro("row_bytes", &Shape::row_bytes);

    nb::class_<Layout>(m, "Layout")
        .def("__init__", &make_layout, "parts"_a, "tables"_a, "blocks"_a, "block_tokens"_a)
        .def_prop_ro("layers", &Layout::layers)
        .def_ro("block_tokens", &Layout::block_tokens)
        .def("find_overlap", &Layout::find_overlap)
        .def("block_bytes",
             [](const Layout& layout, i64 first_layer, i64 end_layer) {
                 check_layers(layout, first_layer, end_layer);
                 return layout.lead_bytes[end_layer] - layout.lead_bytes[first_layer];
             })
        .def("check_slots", [](const Layout& layout, const std::vector<SlotTuple>& slots,
                               i64 pool_bytes) { check_slots(layout, slots, pool_bytes); });

    nb::class_<Mapping>(m, "Mapping", nb::type_slots(mapping_slots))
        .def(nb::init<int, i64>(), "fd"_a, "size_bytes"_a)
        .def("populate", &Mapping::populate, released())
        .def("take_huge_pages", &Mapping::take_huge_pages, released())
        .def("refuse_huge_pages", &Mapping::refuse_huge_pages, released())
        .def("prefer_node", &Mapping::prefer_node, released())
        .def("bytes_off_node", &Mapping::bytes_off_node, released());
}
