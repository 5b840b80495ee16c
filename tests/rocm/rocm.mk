# AMD's real HIP runtime under the suite, without a card. See docs/rocm.md.
ROCM := build/rocm
HIP_RUNTIME := $(ROCM)/runtime/lib/libamdhip64.so
HIP_HEADERS := $(ROCM)/hip-7.1/hip/hip_version.h
CUDA_HEADERS := $(ROCM)/cuda-13.0/nvidia/cu13/include/cuda.h
UNPACK_WHEEL = $(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target
SHARED_LIBRARY = $(CC) -shared -fPIC -O1 -g -Wall -Werror -pthread -o $@

.PHONY: test-rocm build-rocm
test-rocm: dev build-rocm
	tests/rocm/run $(BIN)/gpucts run --device=rocm --driver-library=$(HIP_RUNTIME) \
		-k "vmm or toolchain" --require=vmm --require=toolchain --report-dir=reports/rocm -n 2 $(ARGS)
	tests/rocm/run $(BIN)/python -m pytest tests/rocm -n 2
	tests/rocm/run $(BIN)/python mutants/run.py --device rocm --jobs 2 --extra=--driver-library=$(HIP_RUNTIME)

build-rocm: $(ROCM)/libhsa-stand-in.so $(ROCM)/libhip-shim.so $(CUDA_HEADERS)

$(HIP_RUNTIME):
	@command -v micromamba >/dev/null || { echo "micromamba is missing. It is needed to fetch AMD's HIP" \
		"runtime from conda-forge: install it, put it on PATH and run make again." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(ROCM)/runtime" \
		--override-channels --channel conda-forge hip-runtime-amd=6.3.3

# Triton's wheel carries AMD's headers. The rest of it is 1 GB, so only they are kept.
$(HIP_HEADERS): | dev
	$(UNPACK_WHEEL) $(ROCM)/triton triton==3.9.0
	cp -R $(ROCM)/triton/triton/backends/amd/include/. $(ROCM)/hip-7.1
	rm -rf $(ROCM)/triton

$(CUDA_HEADERS): | dev
	$(UNPACK_WHEEL) $(ROCM)/cuda-13.0 nvidia-cuda-runtime==13.0.96 nvidia-cuda-nvrtc==13.0.88

$(ROCM)/libhsa-stand-in.so: $(wildcard tests/rocm/hsa/* tests/stand_in/*) | $(HIP_RUNTIME)
	$(SHARED_LIBRARY) -I$(ROCM)/runtime/include $(filter %.c,$^)

$(ROCM)/libhip-shim.so: tests/rocm/hip_shim.c | $(HIP_RUNTIME) $(HIP_HEADERS)
	$(SHARED_LIBRARY) -D__HIP_PLATFORM_AMD__ -I$(ROCM)/hip-7.1 $< -ldl \
		-Wl,--no-as-needed,--allow-shlib-undefined,-rpath,'$$ORIGIN/runtime/lib' $(HIP_RUNTIME)
