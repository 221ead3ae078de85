# The books of a pool's pages.
nanobind_add_module(_pages NOMINSIZE pages/module.cpp)
target_compile_options(_pages PRIVATE -Wall -Wextra)
install(TARGETS _pages LIBRARY DESTINATION kvtier)
