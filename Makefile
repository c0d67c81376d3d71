# Each target sets up what it needs in a virtual environment in this folder.
PYTHON ?= python3
# For test-newest: the newest Python that onnxruntime, the oracle, has wheels for.
NEWEST ?= python3.14
# make test DEVICE=CL ARGS="-k parse"; make conformance ARGS="--path walk conv"; make fuzz ARGS="--count 500"
# make bench ZOO=/data/models ARGS="steady minilm"
DEVICE ?=
ZOO ?=
ARGS ?=
# A count of random graphs, or a range of their seeds, as in 100:150.
GRAPHS ?= 500
# Another version lays some lines out in another way.
CLANG_FORMAT ?= clang-format-19
C_FILES = $(wildcard onnxops/runtime/kernels/*.[ch])

.PHONY: demo test test-embed test-windows test-arm test-oldest test-newest lint format conformance fuzz fuzz-graphs bench
.PHONY: gpu-kernels gpu-check

demo: .venv/installed
	.venv/bin/python examples/demo.py

# An edit to a kernel makes the prebuilt ones stale, and each test that starts cold would then compile them again.
test: .venv/installed-test
	.venv/bin/python -m onnxops.compiler.prebuild
	TEST_DEVICE=$(DEVICE) .venv/bin/python -m pytest -n auto -m "not embed" $(ARGS)

test-embed: .venv-embed/installed
	OMP_NUM_THREADS=1 .venv-embed/bin/python -m pytest -n auto -m embed $(ARGS)

# Under Wine. ARGS=--slice runs a few tests of each kind.
test-windows: .venv/installed-test
	.venv/bin/python -m devtools.foreign windows $(ARGS)

# Under qemu, on a CPU with dot products and on one without.
test-arm: .venv/installed-test
	.venv/bin/python -m devtools.foreign arm $(ARGS)
	.venv/bin/python -m devtools.foreign arm-v8.0 $(ARGS)

# On the oldest libraries that setup.cfg allows.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n auto -m "not embed" $(ARGS)

test-newest: .venv-newest/installed
	.venv-newest/bin/python -m pytest -n auto -m "not embed" $(ARGS)

lint: .venv/installed-lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	.venv/bin/mypy

format: .venv/installed-lint
	.venv/bin/ruff format .
	$(CLANG_FORMAT) -i $(C_FILES)

conformance: .venv-embed/installed
	TEST_DEVICE=$(DEVICE) .venv-embed/bin/python -m devtools.conformance $(ARGS)

fuzz: .venv/installed-test
	.venv/bin/python -m devtools.fuzz $(ARGS)

fuzz-graphs: .venv/installed-test
	TEST_DEVICE=$(DEVICE) TEST_GRAPHS=$(GRAPHS) .venv/bin/python -m pytest -n auto tests/models/test_random_graphs.py $(ARGS)

gpu-kernels: .venv/installed-test
	.venv/bin/python -m devtools.gpu_kernels $(ARGS)

# It installs nothing if PYTHON, or else .venv-bench, has the packages already.
GPU_PACKAGES = import importlib.util as u; exit(not all(map(u.find_spec, "torch transformers onnx tinygrad".split())))
gpu-check:
	@python='$(PYTHON)'; $$python -c '$(GPU_PACKAGES)' || { python=.venv-bench/bin/python; \
		$$python -c '$(GPU_PACKAGES)' 2>/dev/null || $(MAKE) .venv-bench/installed; } && \
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $$python benchmarks/gpu_check.py $(if $(DEVICE),--device $(DEVICE)) $(ARGS)

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/run.py $(if $(DEVICE),--device $(DEVICE)) $(if $(ZOO),--zoo "$(ZOO)") $(ARGS)

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	.venv/bin/python -m pip install -q -e ".[$*]"
	touch $@

.venv-embed/installed: setup.cfg
	$(PYTHON) -m venv .venv-embed
	.venv-embed/bin/python -m pip install -q torch==2.13.0 -e ".[test,embed]"
	touch $@

.venv-oldest/installed: setup.cfg tests/oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install -q -c tests/oldest.txt -e ".[test]"
	touch $@

.venv-newest/installed: setup.cfg
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/python -m pip install -q -e ".[test]"
	touch $@

.venv-bench/installed: setup.cfg
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install -q torch==2.13.0 -e ".[bench,zoo]"
	touch $@
