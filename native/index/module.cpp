// kvtier._index: the prefix tree's node, and loops over many. _index.pyi has the contract.
//
// It uses CPython's own interface, because the interpreter reads such members as fast as
// __slots__, and a binding library's properties ten times slower. Nodes only point to their
// parents, so they form no cycle, and the garbage collector never has to visit them.
#include <Python.h>
#include <structmember.h>

#include <initializer_list>
#include <memory>

#include "../tuples.h"

namespace {

struct Release {
    void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

struct Chunk {
    PyObject_HEAD PyObject *info, *parent, *used_at, *children, *tiers, *continued, *state;
};

enum InfoField { kKey, kParent, kNamespace, kStart, kTokens, kSizeBytes, kInfoFields };

PyTypeObject* chunk_type;

Chunk* as_chunk(PyObject* object) {
    if (Py_IS_TYPE(object, chunk_type)) {
        auto* chunk = reinterpret_cast<Chunk*>(object);
        PyObject* info = chunk->info;
        bool has_info = info && PyTuple_Check(info) && PyTuple_GET_SIZE(info) == kInfoFields;
        if (has_info && chunk->tiers && chunk->children) return chunk;
    }
    PyErr_SetString(PyExc_TypeError, "a whole Chunk is needed");
    return nullptr;
}

PyObject* field(const Chunk* chunk, InfoField name) { return PyTuple_GET_ITEM(chunk->info, name); }

PyObject* make_chunk(PyObject* info, PyObject* parent, PyObject* used_at) {
    Owned zero(PyLong_FromLong(0));
    Chunk* chunk = zero ? PyObject_New(Chunk, chunk_type) : nullptr;
    if (!chunk) return nullptr;
    chunk->info = Py_NewRef(info);
    chunk->parent = Py_NewRef(parent);
    chunk->used_at = Py_NewRef(used_at);
    chunk->children = Py_NewRef(zero.get());
    chunk->tiers = Py_NewRef(zero.get());
    chunk->continued = Py_NewRef(zero.get());
    chunk->state = Py_NewRef(Py_None);
    // It holds only bytes and numbers, but the collector does not see that in a named tuple.
    if (PyTuple_Check(info) && PyObject_GC_IsTracked(info)) PyObject_GC_UnTrack(info);
    return reinterpret_cast<PyObject*>(chunk);
}

PyObject* construct(PyObject*, PyObject* const* arguments, size_t count, PyObject* names) {
    if (PyVectorcall_NARGS(count) != 3 || names) {
        return PyErr_Format(PyExc_TypeError, "a Chunk takes its info, its parent and its last use");
    }
    return make_chunk(arguments[0], arguments[1], arguments[2]);
}

// The ancestors that go with it are freed in a loop: a chain is deeper than the stack.
void destroy(PyObject* object) {
    while (object) {
        auto* chunk = reinterpret_cast<Chunk*>(object);
        PyObject* parent = chunk->parent;
        for (PyObject* member : {chunk->info, chunk->used_at, chunk->children, chunk->tiers,
                                 chunk->continued, chunk->state}) {
            Py_XDECREF(member);
        }
        PyObject_Free(chunk);
        Py_DECREF(chunk_type);
        object = parent && Py_IS_TYPE(parent, chunk_type) && Py_REFCNT(parent) == 1 ? parent : nullptr;
        if (!object) Py_XDECREF(parent);
    }
}

PyMemberDef members[] = {
    {"info", T_OBJECT_EX, offsetof(Chunk, info)},
    {"parent", T_OBJECT_EX, offsetof(Chunk, parent)},
    {"used_at", T_OBJECT_EX, offsetof(Chunk, used_at)},
    {"children", T_OBJECT_EX, offsetof(Chunk, children)},
    {"tiers", T_OBJECT_EX, offsetof(Chunk, tiers)},
    {"continued", T_OBJECT_EX, offsetof(Chunk, continued)},
    {"state", T_OBJECT_EX, offsetof(Chunk, state)},
    {},
};

PyObject* is_gap(PyObject* object, void*) {
    Chunk* chunk = as_chunk(object);
    return chunk ? PyBool_FromLong(PyObject_Not(field(chunk, kTokens)) > 0) : nullptr;
}

PyGetSetDef properties[] = {{"is_gap", is_gap}, {}};

PyObject* plus(PyObject* number, long more) {
    long value = PyLong_AsLong(number);
    return value == -1 && PyErr_Occurred() ? nullptr : PyLong_FromLong(value + more);
}

// A new child of `parent`, which is like it but for its key.
PyObject* make_child(Chunk* parent, PyObject* key, PyObject* used_at) {
    PyTypeObject* info_type = Py_TYPE(parent->info);
    Owned start(PyNumber_Add(field(parent, kStart), field(parent, kTokens)));
    Owned children(start ? plus(parent->children, 1) : nullptr);
    Owned info(children ? kvtier::allocate_tuple(info_type, kInfoFields) : nullptr);
    if (!info) return nullptr;
    PyObject* fields[] = {key,         field(parent, kKey),    field(parent, kNamespace),
                          start.get(), field(parent, kTokens), field(parent, kSizeBytes)};
    for (int at = 0; at < kInfoFields; ++at) PyTuple_SET_ITEM(info.get(), at, Py_NewRef(fields[at]));
    PyObject* child = make_chunk(info.get(), reinterpret_cast<PyObject*>(parent), used_at);
    if (child) Py_SETREF(parent->children, children.release());
    return child;
}

PyObject* insert_below(PyObject*, PyObject* arguments) {
    PyObject *shards, *first, *keys, *used_at;
    if (!PyArg_ParseTuple(arguments, "OOO!O", &shards, &first, &PyList_Type, &keys, &used_at)) {
        return nullptr;
    }
    Owned chain(PyList_New(0));
    PyObject* last = first;
    for (Py_ssize_t at = 0; chain && at < PyList_GET_SIZE(keys); ++at) {
        Owned key(Py_NewRef(PyList_GET_ITEM(keys, at)));
        const char* bytes = PyBytes_AsString(key.get());
        Chunk* parent = bytes ? as_chunk(last) : nullptr;
        Owned name(parent ? PyBytes_FromStringAndSize(bytes, 1) : nullptr);
        Owned shard(name ? PyObject_GetItem(shards, name.get()) : nullptr);
        if (!shard) return nullptr;
        Owned chunk(Py_XNewRef(PyDict_GetItemWithError(shard.get(), key.get())));
        if (!chunk && !PyErr_Occurred()) {
            chunk.reset(make_child(parent, key.get(), used_at));
            if (chunk && PyDict_SetItem(shard.get(), key.get(), chunk.get())) return nullptr;
        }
        if (!chunk || PyList_Append(chain.get(), chunk.get())) return nullptr;
        last = chunk.get();
    }
    return chain.release();
}

// Calls `visit` with each chunk and a list for the results, until it gives false.
template <typename Visit>
PyObject* collect(PyObject* chunks, Visit visit) {
    Owned all(PySequence_List(chunks)), found(all ? PyList_New(0) : nullptr);
    for (Py_ssize_t at = 0; found && at < PyList_GET_SIZE(all.get()); ++at) {
        PyObject* object = PyList_GET_ITEM(all.get(), at);
        Chunk* chunk = as_chunk(object);
        if (!chunk || !visit(chunk, found.get())) return nullptr;
    }
    return found.release();
}

PyObject* keys_of(PyObject*, PyObject* chunks) {
    return collect(chunks, [](Chunk* chunk, PyObject* keys) {
        return PyList_Append(keys, field(chunk, kKey)) == 0;
    });
}

constexpr Py_ssize_t kRunChunks = 256;

bool continues(Chunk* chunk, Chunk* last) {
    return chunk->parent == reinterpret_cast<PyObject*>(last) &&
           PyLong_AsLong(chunk->tiers) == PyLong_AsLong(last->tiers) &&
           PyLong_AsLong(field(chunk, kTokens)) == PyLong_AsLong(field(last, kTokens));
}

PyObject* runs_of(PyObject*, PyObject* chunks) {
    Chunk* last = nullptr;
    Owned run;
    return collect(chunks, [&](Chunk* chunk, PyObject* runs) {
        if (!last || PyList_GET_SIZE(run.get()) == kRunChunks || !continues(chunk, last)) {
            run.reset(PyErr_Occurred() ? nullptr : PyList_New(0));
            if (!run || PyList_Append(runs, run.get())) return false;
        }
        last = chunk;
        return PyList_Append(run.get(), reinterpret_cast<PyObject*>(chunk)) == 0;
    });
}

PyMethodDef functions[] = {
    {"insert_below", insert_below, METH_VARARGS},
    {"keys_of", keys_of, METH_O},
    {"runs_of", runs_of, METH_O},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {},
};
PyType_Spec spec = {"kvtier._index.Chunk", sizeof(Chunk), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kvtier._index", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__index() {
    Owned module(PyModule_Create(&definition));
    chunk_type = module ? reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec)) : nullptr;
    if (!chunk_type || PyModule_AddType(module.get(), chunk_type) ||
        PyModule_AddIntConstant(module.get(), "RUN_CHUNKS", kRunChunks)) {
        return nullptr;
    }
    chunk_type->tp_vectorcall = construct;
    return module.release();
}
