# The suite on releases of torch, each in an environment of its own. See docs/platforms.md.
RELEASES ?=
ENVIRONMENTS ?= build/versions

.PHONY: test-versions
test-versions: dev
	$(BIN)/python scripts/versions.py --environments=$(ENVIRONMENTS) --extra=-n2 $(ARGS) $(RELEASES)
