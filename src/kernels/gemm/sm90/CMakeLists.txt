file(GLOB formats CONFIGURE_DEPENDS formats/*.cu)
narrows_add_op(SOURCES heuristics.cpp plan.cpp grouped/plan.cpp SM90 gemm.cpp grouped/gemm.cpp ${formats})
