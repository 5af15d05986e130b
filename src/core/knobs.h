#pragma once
extern "C" __attribute__((visibility("default"))) int* narrows_knobs();
inline int knob(int i, int otherwise) { return narrows_knobs()[i] < 0 ? otherwise : narrows_knobs()[i]; }
