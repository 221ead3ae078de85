# The native part of the codec.
nanobind_add_module(_planes NOMINSIZE planes.cpp)
target_compile_options(_planes PRIVATE -O3)
install(TARGETS _planes LIBRARY DESTINATION kvtier)
