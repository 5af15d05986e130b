file(GLOB formats CONFIGURE_DEPENDS formats/*.cu)
narrows_add_op(SOURCES heuristics.cpp plan.cpp SM80 gemm.cpp ${formats})
