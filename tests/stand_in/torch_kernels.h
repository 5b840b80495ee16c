/* Knows torch's kernels by name. Include it in one file of a library, after CUDA's headers and a `mutex`. */

/* A slow clock, so that a sleep outlasts as many steps on a busy host as it does on a card. */
enum { NANOSECONDS_PER_CYCLE = 3 };

static struct kernel { const void *stub; const char *name; } *kernels;
static size_t kernel_count;

/* What the compiler's code calls when a library is loaded, and around each launch. */
void **__cudaRegisterFatBinary(void *image) { return (void **)&kernels; }
void __cudaRegisterFatBinaryEnd(void **image) {}
void __cudaUnregisterFatBinary(void **image) {}
void __cudaRegisterVar(void) {}

void __cudaRegisterFunction(void **image, const void *stub, const char *symbol, const char *name) {
  LOCK_UNTIL_RETURN(mutex);
  if (kernel_count % 4096 == 0) kernels = realloc(kernels, (kernel_count + 4096) * sizeof *kernels);
  kernels[kernel_count++] = (struct kernel){stub, name};
}

static __thread CUstream configured;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream stream) { return configured = stream, 0; }
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, CUstream *stream) { return *stream = configured, 0; }
cudaError_t __cudaGetKernel(const void **kernel, const void *stub) { return *kernel = stub, 0; }

static const char *name_of(const void *stub) {
  LOCK_UNTIL_RETURN(mutex);
  for (size_t i = 0; i < kernel_count; i++)
    if (kernels[i].stub == stub) return kernels[i].name;
  return "of unknown name";
}

/* The bytes of an element, if this is a fill of contiguous memory: (int count, T value, char *target). */
static size_t fill_width(const char *name) {
  const char *functor = strstr(name, "11FillFunctorI");
  if (!functor || !(strstr(name, "vectorized_elementwise_kernel") || strstr(name, "unrolled_elementwise_kernel"))) return 0;
  char type = functor[strlen("11FillFunctorI")]; /* as C++ mangles it */
  return strchr("bah", type) ? 1 : strchr("st", type) ? 2 : strchr("ijf", type) ? 4 : strchr("lmd", type) ? 8 : 0;
}
