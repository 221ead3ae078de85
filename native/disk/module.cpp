// kvtier._disk: the binding. kvtier/_disk.pyi documents it.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cerrno>

#include "../tuples.h"
#include "extent_io.h"
#include "location_table.h"

namespace nb = nanobind;
using namespace kvtier;

namespace {

using Files = std::tuple<decltype(ExtentFiles::fds), uint64_t, Scheduler*>;

ExtentFiles unpack(const Files& files) {
    return {std::get<0>(files), std::get<1>(files), *std::get<2>(files)};
}

struct Flag {
    std::atomic<bool> is_set = false;
};

// An object's contiguous memory, which stays in place for as long as this lives.
class View {
public:
    explicit View(nb::handle object, bool is_written = false) {
        if (PyObject_GetBuffer(object.ptr(), &view_, is_written ? PyBUF_WRITABLE : PyBUF_SIMPLE))
            throw nb::python_error();
    }
    View(const View&) = delete;
    ~View() { PyBuffer_Release(&view_); }

    template <class Row>
    Row* rows() const {
        return static_cast<Row*>(view_.buf);
    }
    template <class Row>
    size_t count() const {
        if (view_.len % sizeof(Row)) throw nb::value_error("a buffer holds part of a row");
        return view_.len / sizeof(Row);
    }

private:
    Py_buffer view_;
};

// The chunks of one call, checked so that no I/O can leave the caller's memory.
class Batch {
public:
    std::vector<ChunkIo> chunks;

    void add(const Location& location, const nb::dict& fragments) {
        ChunkIo& chunk = chunks.emplace_back(ChunkIo{location, {}, {}});
        chunk.extents = {{location.first_block, location.blocks()}};
        if (location.extents == 1) return;
        const nb::object listed = fragments[nb::int_(__builtin_bswap64(location.serial))];
        const View view(listed);
        chunk.extents.assign(view.rows<Extent>(), view.rows<Extent>() + view.count<Extent>());
        uint64_t blocks = 0;
        for (const Extent& extent : chunk.extents) blocks += extent.blocks;
        if (blocks != location.blocks()) throw nb::value_error("the extents do not fit the chunk");
    }

    void attach(nb::handle buffers, bool is_written) {
        if (nb::len(buffers) != chunks.size()) throw nb::value_error("each chunk needs buffers");
        for (size_t at = 0; at < chunks.size(); ++at) {
            size_t left_bytes = chunks[at].location.stored_bytes;
            const nb::object pieces = buffers[at];
            for (const nb::handle piece : pieces) {
                const View& view = views_.emplace_back(piece, is_written);
                const size_t size_bytes = std::min(left_bytes, view.count<char>());
                chunks[at].pieces.push_back({view.rows<char>(), size_bytes});
                left_bytes -= size_bytes;
            }
            if (left_bytes) throw nb::value_error("the buffers are shorter than the chunk");
        }
    }

private:
    std::deque<View> views_;
};

// Runs `call` without the GIL, and raises the errno that it returns.
template <class Call>
void run_or_raise(Call call) {
    int error;
    {
        nb::gil_scoped_release released;
        error = call();
    }
    if (!error) return;
    errno = error;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
}

template <class Row>
std::pair<nb::bytes, Row*> new_rows(size_t count) {
    auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, count * sizeof(Row)));
    if (!bytes.is_valid()) throw nb::python_error();
    return {bytes, reinterpret_cast<Row*>(PyBytes_AsString(bytes.ptr()))};
}

std::vector<int> read_batch(const Files& files, nb::handle locations, nb::dict fragments,
                            nb::handle buffers) {
    const View view(locations);
    Batch batch;
    for (size_t at = 0; at < view.count<Location>(); ++at)
        batch.add(view.rows<Location>()[at], fragments);
    if (!buffers.is_none()) batch.attach(buffers, true);
    nb::gil_scoped_release released;
    return read_chunks(unpack(files), batch.chunks);
}

void write_batch(const Files& files, nb::handle records, nb::dict fragments,
                 nb::handle buffers, uint64_t seed, const Flag& abandoned) {
    const View view(records, true);
    Record* const rows = view.rows<Record>();
    Batch batch;
    for (size_t at = 0; at < view.count<Record>(); ++at) batch.add(rows[at].location, fragments);
    batch.attach(buffers, false);
    run_or_raise(
        [&] { return write_chunks(unpack(files), batch.chunks, rows, seed, abandoned.is_set); });
}

void wipe(const Files& files, nb::handle locations) {
    const View view(locations);
    const std::vector chunks(view.rows<Location>(), view.rows<Location>() + view.count<Location>());
    run_or_raise([&] { return wipe_headers(unpack(files), chunks); });
}

void erase_range(int fd, off_t offset_bytes, off_t size_bytes) {
    run_or_raise([&] {
        // The first keeps the blocks allocated. File systems that lack it have the second.
        for (const int mode : {FALLOC_FL_ZERO_RANGE, FALLOC_FL_PUNCH_HOLE})
            if (!fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, offset_bytes, size_bytes)) return 0;
        return errno;
    });
}

nb::bytes seals(nb::handle records, uint64_t seed) {
    const View view(records);
    const auto [bytes, rows] = new_rows<uint64_t>(view.count<Record>());
    for (size_t at = 0; at < view.count<Record>(); ++at)
        rows[at] = view.rows<Record>()[at].compute_seal(seed);
    return bytes;
}

nb::tuple chunk_infos(nb::handle records, nb::type_object kind) {
    auto* const type = reinterpret_cast<PyTypeObject*>(kind.ptr());
    if (!PyType_IsSubtype(type, &PyTuple_Type)) throw nb::type_error("kind must be a NamedTuple");
    const auto bytes = [](const Key& key) { return nb::bytes(key.data(), key.size()); };
    const View view(records);
    nb::list infos, used_ats;
    nb::object key, name_space, tokens, size_bytes, used_at;
    const Record* last = nullptr;
    for (size_t at = 0; at < view.count<Record>(); ++at) {
        const Record& row = view.rows<Record>()[at];
        const auto parent = last && last->location.key == row.parent ? key : bytes(row.parent);
        key = bytes(row.location.key);
        if (!last || last->name_space != row.name_space) name_space = bytes(row.name_space);
        if (!last || last->tokens != row.tokens) tokens = nb::int_(row.tokens);
        if (!last || last->size_bytes != row.size_bytes) size_bytes = nb::int_(row.size_bytes);
        if (!last || last->used_at != row.used_at) used_at = nb::float_(row.used_at);
        const nb::int_ start(row.start);
        const nb::handle fields[] = {key, parent, name_space, start, tokens, size_bytes};
        const auto info = nb::steal(allocate_tuple(type, std::size(fields)));
        if (!info) throw nb::python_error();
        for (size_t field = 0; field < std::size(fields); ++field)
            PyTuple_SET_ITEM(info.ptr(), field, fields[field].inc_ref().ptr());
        infos.append(info);
        used_ats.append(used_at);
        last = &row;
    }
    return nb::make_tuple(infos, used_ats);
}

void put(LocationTable& table, nb::handle records) {
    constexpr size_t kAhead = 8;
    const View view(records);
    const Record* const rows = view.rows<Record>();
    const size_t count = view.count<Record>();
    table.reserve(table.rows().size() + count);
    for (size_t at = 0; at < count; ++at) {
        if (at + kAhead < count) table.prefetch(rows[at + kAhead].location.key);
        table.put(rows[at].location);
    }
}

template <bool kErases>
nb::bytes find(LocationTable& table, nb::handle keys) {
    const View view(keys);
    const auto [bytes, rows] = new_rows<Location>(view.count<Key>());
    for (size_t at = 0; at < view.count<Key>(); ++at) {
        const Location* const found = table.find(view.rows<Key>()[at]);
        rows[at] = found ? *found : Location{};
        if (kErases && found) table.erase(rows[at].key);
    }
    return bytes;
}

nb::bytes rows_of(const LocationTable& table, size_t start, size_t count) {
    const auto& all = table.rows();
    start = std::min(start, all.size());
    count = std::min(count, all.size() - start);
    const auto [bytes, rows] = new_rows<Location>(count);
    std::copy_n(all.begin() + start, count, rows);
    return bytes;
}

}  // namespace

NB_MODULE(_disk, module) {
    module.def("read", &read_batch, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
    module.def("write", &write_batch);
    module.def("wipe_headers", &wipe);
    module.def("erase_range", &erase_range);
    module.def("seals", &seals);
    module.def("chunk_infos", &chunk_infos);
    nb::class_<Flag>(module, "Flag")
        .def(nb::init<>())
        .def("set", [](Flag& flag) { flag.is_set = true; })
        .def("is_set", [](const Flag& flag) { return flag.is_set.load(); });
    nb::class_<Scheduler>(module, "Scheduler")
        .def(nb::init<>())
        .def("favour_reads", &Scheduler::favour_reads);
    nb::class_<LocationTable>(module, "LocationTable")
        .def(nb::init<>())
        .def("__len__", [](const LocationTable& table) { return table.rows().size(); })
        .def("put", &put)
        .def("find", &find<false>)
        .def("pop", &find<true>)
        .def("rows", &rows_of);
}
