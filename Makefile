PYTHON ?= python3
VENV ?= .venv
# More requirements for the environment, such as pinned versions.
PINS ?=
BIN := $(VENV)/bin
PEERS := build/peers
# The Python that the peers' wheels must suit, if they are for another machine.
PEERS_PYTHON ?= $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
CARRY := build/carry
CARRY_PYTHON ?= 3.12
OUT ?= results

.PHONY: demo test test-slow lint audit peers carry gpu-check report

demo: $(VENV)/.ready
	$(BIN)/python examples/train_lm.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup -m 'not slow'
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup --gpu; fi

test-slow: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m slow

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

audit: $(VENV)/.ready
	$(BIN)/python -m bench audit

# Runs in the machine's own Python, and installs nothing.
gpu-check:
	$(PYTHON) -m bench.gpu_check --out $(OUT) --bench='$(BENCH)' $(if $(LIMIT),--seconds $(LIMIT)) $(STAGES)

# All that `gpu-check` needs on a machine with no network, whose Python is CARRY_PYTHON.
carry: $(VENV)/.ready
	rm -rf $(CARRY)
	$(MAKE) peers PEERS=$(CARRY)/peers PEERS_PYTHON=$(CARRY_PYTHON)
	tar -czf $(CARRY)/peers.tar.gz -C $(CARRY)/peers .
	rm -rf $(CARRY)/peers
	$(BIN)/python -m pip download -q --no-deps --dest $(CARRY) transformers==5.18.0

report: $(VENV)/.ready
	$(BIN)/python -m bench report $(OUT)/gpu-check.tar.gz

$(VENV)/.ready: pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[test,lint]' $(PINS)
	touch $@

# TransformerEngine and MegaBlocks cannot be imported without their binaries, so only their Triton
# files are kept, off the import path. MegaBlocks' setup.py asks for a GPU unless told a target.
peers: $(VENV)/.ready
	rm -rf $(PEERS) $(PEERS).tmp
	$(BIN)/python -m pip install -q --no-compile --no-deps --python-version 3.12 --ignore-requires-python \
		--target $(PEERS) 'megatron-core==0.21.*'
	$(BIN)/python -m pip install -q --no-compile --no-deps --target $(PEERS) 'deepspeed==0.20.*' 'liger-kernel==0.8.*'
	$(BIN)/python -m pip install -q --no-compile --only-binary :all: --python-version $(PEERS_PYTHON) \
		--target $(PEERS).tmp einops hjson msgpack psutil py-cpuinfo pydantic
	cp -r $(PEERS).tmp/* $(PEERS)
	$(BIN)/python -m pip install -q --no-compile --no-deps --target $(PEERS).tmp 'transformer-engine==2.22.*'
	TORCH_CUDA_ARCH_LIST=9.0 $(BIN)/python -m pip download -q --no-deps --no-build-isolation \
		--dest $(PEERS).tmp megablocks==0.10.0
	mkdir $(PEERS)/unimportable
	tar -xf $(PEERS).tmp/megablocks-*.tar.gz -C $(PEERS)/unimportable --strip-components 1 \
		--wildcards '*/megablocks/backend/kernels.py'
	cd $(PEERS).tmp && cp --parents transformer_engine/*/triton/permutation.py $(CURDIR)/$(PEERS)/unimportable
	rm -rf $(PEERS).tmp
