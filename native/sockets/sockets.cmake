# The native part of the socket layer. OpenSSL is loaded at run time, so the build needs none.
nanobind_add_module(_sockets NOMINSIZE sockets/module.cpp sockets/ring.cpp sockets/tls.cpp)
target_compile_options(_sockets PRIVATE -Wall -Wextra)
target_link_libraries(_sockets PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _sockets LIBRARY DESTINATION kvtier)
