// Stands in front of glibc's header of this name when nvcc compiles, and hides its C23 functions.
// glibc declares sinpi and cospi from 2.41 on, and rsqrt from 2.42, as noexcept. Toolkits before
// CUDA 13.2 declare some of them without it, and then no file compiles. We call none of them.
// There is no include guard, because <math.h> reads this header once for each floating-point type.
#pragma GCC system_header
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
