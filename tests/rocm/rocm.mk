# AMD's real runtime under the suite, without a card. See docs/platforms.md.
ROCM := build/rocm
HIP_RELEASES := 7.2 6.4
DEBIAN_SUITE_7.2 := experimental
DEBIAN_SUITE_6.4 := forky
NEWEST_HIP := $(ROCM)/$(firstword $(HIP_RELEASES))
BRIDGED_TORCH := build/cuda/2.16.0
CUDA_INCLUDE := $(ROCM)/cuda-13.0/nvidia/cu13/include
SHARED_LIBRARY = $(CC) -shared -fPIC -O1 -g -Wall -Werror -pthread -o $@
AMD_HEADERS := -isystem $(NEWEST_HIP)/usr/include -isystem $(NEWEST_HIP)/usr/include/libdrm
ON_HIP = tests/rocm/run $(BIN)/gpucts run --device=rocm:0 -n 2 \
	--subsystem=vmm --subsystem=toolchain --require=vmm --require=toolchain
ROCM_REQUIRED := allocator:expandable allocator:classic allocator:peer-access allocator:refusals ipc:expandable ipc:classic
HUNT_ON_HIP = tests/rocm/run $(BIN)/python mutants/run.py --device rocm:0 --jobs 2 --smoke-only \
	--extra=--shrink-timeout=0.5
# Parts of the names of the faults to plant beneath torch. Empty means all.
FAULTS_WITH_TORCH ?=
WITH_TORCH := --python=$(NEWEST_HIP)/torch
without_torch = --python=$(ROCM)/$1/env --driver-library=$(ROCM)/$1/libamdhip64.so

.PHONY: test-rocm build-rocm run-rocm
test-rocm: run-rocm run-hip-6.4
	tests/rocm/run $(NEWEST_HIP)/env/bin/python -m pytest tests/rocm -n 2 --dist worksteal
	$(HUNT_ON_HIP) $(addprefix --extra=,$(call without_torch,6.4))
	$(HUNT_ON_HIP) --extra=$(WITH_TORCH) $(FAULTS_WITH_TORCH)

run-rocm: build-rocm
	$(ON_HIP) $(WITH_TORCH) --subsystem=allocator --subsystem=ipc $(ROCM_REQUIRED:%=--require=%) \
		--report-dir=reports/rocm $(ARGS)

run-hip-%: build-rocm
	$(ON_HIP) $(call without_torch,$*) --report-dir=reports/hip-$* $(ARGS)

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
