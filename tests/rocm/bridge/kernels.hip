// torch's sleep and fill, for HIP to launch. amdgpu/kernels.c does their work.
typedef unsigned long long word;

extern "C" __global__ void linger(word nanoseconds) {
  for (word start = wall_clock64(); (wall_clock64() - start) * 10 < nanoseconds;) {}
}

extern "C" __global__ void fill(char *target, word value, word width, word count) {
  for (word byte = 0; byte < width * count; byte++) target[byte] = value >> byte % width * 8;
}
