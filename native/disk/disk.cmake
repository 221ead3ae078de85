# The native part of the disk tier.
nanobind_add_module(_disk NOMINSIZE disk/extent_io.cpp disk/module.cpp)
target_compile_options(_disk PRIVATE -O3 -Wall -Wextra)
target_link_libraries(_disk PRIVATE Threads::Threads)
install(TARGETS _disk LIBRARY DESTINATION kvtier)
