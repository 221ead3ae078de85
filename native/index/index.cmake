# The prefix index's nodes, and its loops over many of them.
Python_add_library(_index MODULE index/module.cpp)
nanobind_extension(_index)
target_compile_options(_index PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
install(TARGETS _index LIBRARY DESTINATION kvtier)
