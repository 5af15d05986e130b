narrows_add_op(SOURCES op.cpp)
