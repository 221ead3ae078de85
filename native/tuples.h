// Named tuples, made without a call of their class.
#pragma once

#include <Python.h>

namespace kvtier {

// The caller sets each item. Null on an error.
inline PyObject* allocate_tuple(PyTypeObject* type, Py_ssize_t items) {
    PyObject* tuple = type->tp_alloc(type, items);
#if PY_VERSION_HEX >= 0x030E0000
    // Since 3.14 a tuple remembers its hash, and the zero of fresh memory would pass for that.
    if (tuple) reinterpret_cast<PyTupleObject*>(tuple)->ob_hash = -1;
#endif
    return tuple;
}

}  // namespace kvtier
