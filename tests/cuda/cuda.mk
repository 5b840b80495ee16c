# Stock CUDA builds of torch under the suite, without a card. See docs/platforms.md.
CUDA := build/cuda
CUDA_TORCH ?= 2.11.0 2.16.0
FAULTS ?= allocator ipc.

# The stand-in's own tests and most planted faults need only the first.
CUDA_FIRST = $(CUDA)/$(firstword $(CUDA_TORCH))
CUDA_LAST = $(CUDA)/$(lastword $(CUDA_TORCH))
CUDA_REQUIRED := vmm allocator:expandable allocator:classic allocator:peer-access ipc:classic

.PHONY: test-cuda build-cuda
test-cuda: $(CUDA_TORCH:%=run-cuda-%)
	tests/cuda/run $(CUDA_FIRST) $(BIN)/python -m pytest tests/cuda -n 2 --dist loadfile
	tests/cuda/run $(CUDA_FIRST) $(BIN)/python mutants/run.py $(FAULTS) --device cuda:0 --jobs 2 --smoke-only \
		--extra=--python=$(CUDA_FIRST)/env --extra=--shrink-timeout=0.5
	tests/cuda/run $(CUDA_LAST) $(BIN)/python mutants/run.py newest_torch. --device cuda:0 --jobs 2 --smoke-only \
		--extra=--python=$(CUDA_LAST)/env --extra=--shrink-timeout=0.5

run-cuda-%: dev $(CUDA)/%/libcuda.so.1
	tests/cuda/run $(CUDA)/$* $(BIN)/gpucts run --python=$(CUDA)/$*/env --device=cuda:0 -n 2 --report-dir=reports/cuda-$* \
		--subsystem=vmm --subsystem=allocator --subsystem=ipc $(CUDA_REQUIRED:%=--require=%) $(ARGS)

build-cuda: $(CUDA_TORCH:%=$(CUDA)/%/libcuda.so.1)

.PRECIOUS: $(CUDA)/%/installed $(CUDA)/%/libcuda.so.1
$(CUDA)/%/installed: | dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)/env
	$(BIN)/uv pip install --quiet --python $(@D)/env --excludes tests/cuda/unneeded.txt torch==$*
	@# Workers write no bytecode, and compiling torch takes longer than most runs.
	PYTHONDONTWRITEBYTECODE= $(@D)/env/bin/python -W ignore -c 'import torch.multiprocessing'
	touch $@

$(CUDA)/%/libcuda.so.1: $(CUDA)/%/installed tests/cuda/build mutants/hooks.c $(wildcard tests/cuda/driver/*.[ch] tests/stand_in/*)
	tests/cuda/build $(@D)/env/bin/python $(@D)
