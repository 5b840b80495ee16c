# AMD's real runtime under the suite, without a card. See docs/rocm.md.
ROCM := build/rocm
HIP_RELEASES := 7.2 6.4
DEBIAN_SUITE_7.2 := experimental
DEBIAN_SUITE_6.4 := forky
NEWEST_HIP := $(ROCM)/$(firstword $(HIP_RELEASES))
BRIDGED_TORCH := build/cuda/2.16.0
CUDA_INCLUDE := $(ROCM)/cuda-13.0/nvidia/cu13/include
SHARED_LIBRARY = $(CC) -shared -fPIC -O1 -g -Wall -Werror -pthread -o $@
AMD_HEADERS := -isystem $(NEWEST_HIP)/usr/include -isystem $(NEWEST_HIP)/usr/include/libdrm
ON_HIP = tests/rocm/run $(BIN)/gpucts run --device=rocm:0 -n 2

.PHONY: test-rocm build-rocm run-rocm-torch
test-rocm: $(HIP_RELEASES:%=run-hip-%)
	tests/rocm/run $(NEWEST_HIP)/env/bin/python -m pytest tests/rocm -n 2 --dist worksteal
	tests/rocm/run $(BIN)/python mutants/run.py rocm. toolchain. --device rocm:0 --jobs 2 --smoke-only --extra=--shrink-timeout=0.5 \
		--extra=--python=$(ROCM)/6.4/env --extra=--driver-library=$(ROCM)/6.4/libamdhip64.so

run-hip-%: build-rocm
	$(ON_HIP) --python=$(ROCM)/$*/env --driver-library=$(ROCM)/$*/libamdhip64.so --report-dir=reports/hip-$* \
		--subsystem=vmm --subsystem=toolchain --require=vmm --require=toolchain $(ARGS)

run-rocm-torch: build-rocm
	$(ON_HIP) --python=$(NEWEST_HIP)/torch --report-dir=reports/rocm --subsystem=allocator --subsystem=ipc \
		--require=allocator:expandable --require=allocator:classic --require=allocator:peer-access $(ARGS)

build-rocm: $(HIP_RELEASES:%=$(ROCM)/%/env/bin/python) $(ROCM)/libamdgpu-stand-in.so $(ROCM)/libhip-shim.so \
	$(ROCM)/libfaults.so $(NEWEST_HIP)/torch/libc10_hip.so

.PRECIOUS: $(ROCM)/%/versions
$(ROCM)/%/versions:
	tests/rocm/fetch $(DEBIAN_SUITE_$*) $(basename $*) $(@D)

$(ROCM)/%/env/bin/python: $(ROCM)/%/versions tests/rocm/interpreter | dev
	tests/rocm/interpreter $(VENV) $(ROCM)/$* env

$(CUDA_INCLUDE)/cuda.h: | dev
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(ROCM)/cuda-13.0 \
		nvidia-cuda-runtime==13.0.96 nvidia-cuda-nvrtc==13.0.88

$(ROCM)/libamdgpu-stand-in.so: $(wildcard tests/rocm/amdgpu/* tests/stand_in/*) tests/cuda/driver/cards.c \
		tests/cuda/driver/stand_in.h $(NEWEST_HIP)/versions $(CUDA_INCLUDE)/cuda.h
	$(SHARED_LIBRARY) $(AMD_HEADERS) -isystem $(CUDA_INCLUDE) $(filter %.c,$^) -ldl

$(ROCM)/libhip-shim.so: tests/rocm/hip_shim.c $(NEWEST_HIP)/versions
	$(SHARED_LIBRARY) -D__HIP_PLATFORM_AMD__ $(AMD_HEADERS) $< -ldl \
		-Wl,--no-as-needed,--allow-shlib-undefined $(NEWEST_HIP)/libamdhip64.so

$(ROCM)/libfaults.so: tests/rocm/faults.c mutants/hooks.c $(NEWEST_HIP)/versions
	$(SHARED_LIBRARY) $(AMD_HEADERS) $(filter %.c,$^) -ldl

$(NEWEST_HIP)/torch/libc10_hip.so: $(wildcard tests/rocm/bridge/* tests/stand_in/*) $(NEWEST_HIP)/env/bin/python \
		$(BRIDGED_TORCH)/libcuda.so.1
	tests/rocm/bridge/build $(BRIDGED_TORCH) $(NEWEST_HIP)
