# The prefix index's nodes, and its loops over many of them.
Python_add_library(_index MODULE WITH_SOABI index/module.cpp)
target_compile_options(_index PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
install(TARGETS _index LIBRARY DESTINATION kvtier)
