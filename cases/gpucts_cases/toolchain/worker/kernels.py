"""Small kernels that each use one thing which PyTorch's operators rely on. Standard library only.

Each defines `T apply<T>(T x, T y)`. `source_of` wraps it in an elementwise kernel for each precision, all
in one module, because a compiler may mix up the statics of two instances of a template.
"""

C_TYPES = {"float32": "float", "float64": "double"}
ROWS = COLUMNS = 25

_APPLY = "template <typename T> __noinline__ __host__ __device__ T apply(T x, T y)"
_ON_DEVICE = "template <typename T> __device__ T apply(T x, T y)"


def _reciprocals(start: int, count: int) -> str:
    return "{" + ", ".join(f"T(1.0 / {number})" for number in range(start, start + count)) + "}"


CONSTRUCTS = {
    "static_scalars": f"""{_APPLY} {{
  static const T EPSILON = sizeof(T) == 8 ? 0x1p-52 : 0x1p-23;
  static const T THIRD = 1.0 / 3;
  static const int LIMIT = 20;
  if (x < 0) return EPSILON;
  if (x >= LIMIT) return THIRD;
  T halved = 1;
  for (int i = 0; i < LIMIT && i < x; i++) halved /= 2;
  return halved;
}}""",
    "static_table": f"""{_APPLY} {{
  static const T FIRST[{COLUMNS}] = {_reciprocals(1, COLUMNS)};
  static constexpr T SECOND[{COLUMNS}] = {_reciprocals(1 + COLUMNS, COLUMNS)};
  return (int(y) % 2 ? SECOND : FIRST)[int(x)];
}}""",
    "static_mutable_table": f"""{_APPLY} {{
  static T TABLE[2][{COLUMNS}] = {{{_reciprocals(1, COLUMNS)}, {_reciprocals(1 + COLUMNS, COLUMNS)}}};
  return TABLE[int(y)][int(x)];
}}""",
    "static_matrix": f"""{_APPLY} {{
  static const T TABLE[{ROWS}][{COLUMNS}] = {{
    {", ".join(_reciprocals(1 + row * COLUMNS, COLUMNS) for row in range(ROWS))}}};
  return TABLE[int(y)][int(x)];
}}""",
    "const_pointers": f"""template <typename T>
__noinline__ __host__ __device__ T horner(T x, const T table[], long long degree, bool backward) {{
  const T* next = backward ? table + degree : table;
  T sum = *next;
  for (long long i = 0; i < degree; i++) sum = sum * x + *(next += backward ? -1 : 1);
  return sum;
}}
{_APPLY} {{
  static const T IN_MEMORY[] = {{1, 2, 3, 4, 5, 6, 7, 8, 9}};
  const T on_stack[] = {{1, 2, 3, 4, x, 6, 7, 8, 9}};
  const T* const table = int(y) & 2 ? on_stack : IN_MEMORY;
  return horner(x, table, sizeof IN_MEMORY / sizeof(T) - 1, int(y) & 1);
}}""",
}

# The instructions behind c10::Half and c10::BFloat16. A 16-bit value travels as its bits, in a float.
CONVERSIONS = {
    "to_float16": f"""{_ON_DEVICE} {{
#ifdef __CUDA_ARCH__
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return __builtin_bit_cast(unsigned short, _Float16(x));
#endif
}}""",
    "from_float16": f"""{_ON_DEVICE} {{
  unsigned short bits = x;
#ifdef __CUDA_ARCH__
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  return __builtin_bit_cast(_Float16, bits);
#endif
}}""",
    "to_bfloat16": f"""{_ON_DEVICE} {{
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}}""",
    "from_bfloat16": f"{_ON_DEVICE} {{ return __uint_as_float(unsigned(x) << 16); }}",
}

MATH_FUNCTIONS = {
    name: f"{_ON_DEVICE} {{ return ::{name}({'x, y' if name == 'pow' else 'x'}); }}"
    for name in ("exp", "expm1", "log", "log1p", "pow", "sqrt", "erfc", "lgamma")
}

KERNELS = CONSTRUCTS | CONVERSIONS | MATH_FUNCTIONS

_ENTRY = """
extern "C" __global__ void evaluate_{dtype}(
    const {T}* __restrict__ x, const {T}* __restrict__ y, {T}* __restrict__ result, int count) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) result[i] = apply<{T}>(x[i], y[i]);
}}
"""


def dtypes_of(kernel: str) -> list[str]:
    return ["float32"] if kernel in CONVERSIONS else list(C_TYPES)


def source_of(kernel: str) -> str:
    """A module with `evaluate_DTYPE(x, y, result, count)` for each of the kernel's dtypes."""
    return KERNELS[kernel] + "".join(
        _ENTRY.format(dtype=dtype, T=C_TYPES[dtype]) for dtype in dtypes_of(kernel)
    )
