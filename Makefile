PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python -m

# This machine's GPUs, or else one architecture. pip and the wheel build for more.
export FUSED_BN_CUDA_ARCHS ?= local

.PHONY: demo test test-slow test-colab build lint format lock sanitize neon wheel

# Most of the build is GPU code, which a first look on a machine with no GPU need not wait for.
demo: export FUSED_BN_CPU_ONLY ?= $(if $(shell command -v nvidia-smi),0,1)
demo: build
	$(RUN) examples.demo

test: $(VENV)/.test build
	$(RUN) tools.bazel test //tests/cc/...
	$(RUN) pytest -n 2 --dist worksteal -m "not slow"

# Published networks, the other Keras versions, and the wheel.
test-slow: $(VENV)/.test build
	$(RUN) pytest -n 2 --dist worksteal -m slow

# enable(), XLA and exports under the older Python, TensorFlow and Keras that Colab has.
test-colab: $(VENV)/.demo
	$(RUN) tools.colab

# Puts the libraries into tf_fused_bn/, where Python finds them from this folder.
build: $(VENV)/.demo
	$(RUN) tools.install

lint: $(VENV)/.test
	$(RUN) tools.lint

format: $(VENV)/.test
	$(RUN) tools.lint --fix

# Pins the newest versions that requirements/*.in allow. TensorFlow bounds h5py itself, and
# differently in the wheel for each Python.
LOCK = $(RUN) uv pip compile --quiet --upgrade --universal --no-header --no-annotate \
	--no-emit-package h5py
lock: $(VENV)/.test
	$(LOCK) --python-version=3.10 requirements/test.in -o requirements/test.txt
	$(LOCK) --python-version=3.10 requirements/demo.in -o requirements/demo.txt -c requirements/test.txt
	$(LOCK) --python-version=3.12 requirements/colab.in -o requirements/colab.txt

# SANITIZERS=--config=tsan checks for data races instead.
SANITIZERS ?= --config=asan --config=ubsan
sanitize: $(VENV)/.demo
	$(RUN) tools.bazel test $(SANITIZERS) //tests/cc/...

neon: $(VENV)/.demo
	$(RUN) tools.neon

wheel: $(VENV)/.test
	$(RUN) tools.release

$(VENV)/.%: requirements/%.txt
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install -r $<
	touch $@
