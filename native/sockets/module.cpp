// kvtier._sockets: moves many stretches of memory through a socket, plain, under TLS or by a ring.
//
// A thread that gives up the GIL may wait 5 ms to get it back. So a call keeps the GIL if it is
// short and need not wait, and otherwise gives it up once.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <cerrno>
#include <chrono>
#include <cstdint>

#include "ring.h"
#include "tls.h"

namespace nb = nanobind;
using namespace nb::literals;
using kvtier::Layer;
using kvtier::Ring;
using kvtier::TlsContext;
using kvtier::TlsSession;

namespace {

using Spans = nb::ndarray<int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Clock = std::chrono::steady_clock;

// The kernel copies in a call's whole list, however little of it the socket can serve.
constexpr size_t kMaxVectors = 1024;
constexpr int64_t kCallBytes = 4 << 20;
constexpr int64_t kLayerCallBytes = 512 << 10;
constexpr int64_t kShortBytes = 64 << 10;

[[noreturn]] void raise_errno(int error) {
    errno = error;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
}

bool is_blocked(int error) { return error == EAGAIN || error == EINTR; }

struct Stream {
    int fd;
    Layer* layer;

    ssize_t move(bool receive, iovec* vectors, size_t count) const {
        // Not even what a layer has buffered: a forked child must not read its parent's bytes.
        if (fd < 0) {
            errno = EBADF;
            return -1;
        }
        if (layer)
            return receive ? layer->receive(fd, vectors, count) : layer->send(fd, vectors, count);
        msghdr message{};
        message.msg_iov = vectors;
        message.msg_iovlen = count;
        return receive ? recvmsg(fd, &message, MSG_DONTWAIT)
                       : sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    }

    short events(bool receive) const {
        return receive ? POLLIN : layer ? layer->send_events() : POLLOUT;
    }

    // False if the time is over, or a signal has come.
    bool wait(short events, int wait_ms) const {
        pollfd wanted{fd, events, 0};
        return poll(&wanted, 1, wait_ms) > 0;
    }
};

struct Mover {
    Stream stream;
    bool receive;
    int64_t* spans;
    size_t count, done = 0;
    int64_t moved_bytes = 0;

    bool is_short() const {
        int64_t size_bytes = 0;
        for (size_t at = 0; at < count && size_bytes <= kShortBytes; ++at)
            size_bytes += spans[2 * at + 1];
        return size_bytes <= kShortBytes;
    }

    ssize_t call() const {
        iovec vectors[kMaxVectors];
        const int64_t limit_bytes = stream.layer ? kLayerCallBytes : kCallBytes;
        size_t listed = 0;
        int64_t size_bytes = 0;
        for (size_t at = done; at < count && listed < kMaxVectors && size_bytes < limit_bytes;
             ++at) {
            vectors[listed++] = {reinterpret_cast<void*>(spans[2 * at]), size_t(spans[2 * at + 1])};
            size_bytes += spans[2 * at + 1];
        }
        return stream.move(receive, vectors, listed);
    }

    void advance(int64_t size_bytes) {
        moved_bytes += size_bytes;
        for (; done < count && spans[2 * done + 1] <= size_bytes; ++done)
            size_bytes -= spans[2 * done + 1];
        if (done < count) {
            spans[2 * done] += size_bytes;
            spans[2 * done + 1] -= size_bytes;
        }
    }

    // Returns an errno, or 0.
    int run(int wait_ms, int turn_ms) {
        const auto end = Clock::now() + std::chrono::milliseconds(turn_ms);
        advance(0);
        while (done < count) {
            const ssize_t size_bytes = call();
            if (size_bytes == 0) return ECONNRESET;
            if (size_bytes > 0) {
                advance(size_bytes);
            } else {
                if (!is_blocked(errno)) return errno;
                if (!wait_ms || !stream.wait(stream.events(receive), wait_ms)) break;
            }
            if (Clock::now() >= end) break;
        }
        return 0;
    }
};

std::pair<size_t, int64_t> pump(int fd, Spans spans, bool receive, int wait_ms, int turn_ms,
                                Layer* layer) {
    Mover mover{{fd, layer}, receive, spans.data(), spans.shape(0)};
    const bool is_short = mover.is_short();
    int error = is_short ? mover.run(0, turn_ms) : 0;
    if (!is_short || (!error && wait_ms && mover.done < mover.count)) {
        nb::gil_scoped_release released;
        error = mover.run(wait_ms, turn_ms);
    }
    if (error) raise_errno(error);
    return {mover.done, mover.moved_bytes};
}

size_t send_now(int fd, nb::handle data, Layer* layer) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(data.ptr(), &buffer, PyBUF_SIMPLE)) throw nb::python_error();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> owner(&buffer, PyBuffer_Release);
    iovec vector{buffer.buf, size_t(buffer.len)};
    const ssize_t size_bytes = Stream{fd, layer}.move(false, &vector, 1);
    if (size_bytes < 0 && !is_blocked(errno)) raise_errno(errno);
    return size_bytes < 0 ? 0 : size_bytes;
}

nb::object receive_some(int fd, size_t limit_bytes, int wait_ms, Layer* layer) {
    const Stream stream{fd, layer};
    const std::unique_ptr<char[]> data(new char[limit_bytes]);
    iovec vector{data.get(), limit_bytes};
    ssize_t size_bytes;
    int error;
    const auto attempt = [&] {
        size_bytes = stream.move(true, &vector, 1);
        error = size_bytes < 0 ? errno : 0;
    };
    attempt();
    if (is_blocked(error) && wait_ms) {
        nb::gil_scoped_release released;
        if (stream.wait(POLLIN, wait_ms)) attempt();
    }
    if (is_blocked(error)) return nb::none();
    if (error) raise_errno(error);
    return nb::bytes(data.get(), size_bytes);
}

nb::bytes to_bytes(const std::string& data) { return nb::bytes(data.data(), data.size()); }

void define_tls(nb::module_& module) {
    PyObject* error = PyErr_NewException("kvtier._sockets.TlsError", PyExc_OSError, nullptr);
    module.attr("TlsError") = nb::handle(error);
    nb::register_exception_translator(
        [](const std::exception_ptr& thrown, void* type) {
            try {
                std::rethrow_exception(thrown);
            } catch (const kvtier::TlsError& failure) {
                PyErr_SetObject(static_cast<PyObject*>(type),
                                nb::make_tuple(EPROTO, failure.what()).ptr());
            }
        },
        error);

    nb::class_<TlsContext>(module, "TlsContext")
        .def(
            "__init__",
            [](TlsContext* self, bool is_server, std::string certificate, std::string key,
               std::string authorities, bool admits_anonymous, uint64_t rekey_bytes) {
                new (self) TlsContext(
                    {is_server, certificate, key, authorities, admits_anonymous, rekey_bytes});
            },
            "is_server"_a, "certificate"_a, "key"_a, "authorities"_a, "admits_anonymous"_a,
            "rekey_bytes"_a);

    nb::class_<TlsSession, Layer>(module, "TlsSession")
        .def(nb::init<const TlsContext&, const std::string&, bool>(), "context"_a, "host"_a = "",
             "host_is_ip"_a = false)
        .def("handshake",
             [](TlsSession& self, int fd) {
                 const int events = self.handshake(fd);
                 if (events < 0) raise_errno(errno);
                 return events;
             })
        .def_prop_ro("cipher", &TlsSession::cipher)
        .def_prop_ro("certificate", [](TlsSession& self) { return to_bytes(self.certificate()); })
        .def_prop_ro("certificate_names", [](TlsSession& self) {
            nb::list names;
            for (const std::string& name : self.certificate_names()) names.append(name);
            return names;
        });
}

}  // namespace

NB_MODULE(_sockets, module) {
    // A daemon thread may still hold a session as Python exits.
    nb::set_leak_warnings(false);
    nb::class_<Layer>(module, "Layer")
        .def_prop_ro("has_buffered", &Layer::has_buffered)
        .def_prop_ro("send_events", &Layer::send_events);
    define_tls(module);
    nb::class_<Ring, Layer>(module, "Ring")
        .def(
            "__init__",
            [](Ring* self, Memory memory, bool is_first) {
                new (self) Ring(reinterpret_cast<char*>(memory.data()), memory.size(), is_first);
            },
            "memory"_a.noconvert(), "is_first"_a, nb::keep_alive<1, 2>());
    const auto layer = "layer"_a.none() = nb::none();
    module.def("pump", &pump, "fd"_a, "spans"_a.noconvert(), "receive"_a, "wait_ms"_a, "turn_ms"_a,
               layer);
    module.def("send_now", &send_now, "fd"_a, "data"_a, layer);
    module.def("receive_some", &receive_some, "fd"_a, "limit_bytes"_a, "wait_ms"_a, layer);
    module.def("has_ended",
               [](int fd) { return fd < 0 || Stream{fd, nullptr}.wait(POLLRDHUP, 0); });
}
