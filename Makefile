PYTHON ?= python3
BIN := .venv/bin
# The environments are installed without bytecode, so each process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow lint docs parity gpu-compile tpu-compile

setup: .venv/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e ".[test,lint]"
	$(BIN)/python -m pip install -q --no-compile --no-deps "openenv==0.10.*"
	touch $@

demo: setup
	$(BIN)/rlhfjax demo

test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: setup
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference, from the docstrings of the public packages.
docs: setup
	$(BIN)/pdoc --docformat google --template-directory docs/api_template --output-directory build/api \
		rlhfjax $(addprefix rlhfjax.,models algorithms parallel hub training testing)

# An environment of its own, so that `make test` shows that nothing else needs torch.
.venv-parity/ready: pyproject.toml
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python -m pip install -q --no-compile -e ".[parity]"
	.venv-parity/bin/python -m pip install -q --no-compile --upgrade --no-deps --target .venv-parity/transformers-4 \
		"transformers==4.57.*" "tokenizers>=0.22,<=0.23.0" "huggingface-hub<1" requests urllib3 charset-normalizer
	touch $@

parity: .venv-parity/ready
	OMP_NUM_THREADS=1 .venv-parity/bin/pytest -q -n 2 tests/parity

# With the CUDA plugin installed, any JAX process looks for a GPU.
.venv-gpu/ready: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install -q --no-compile -e ".[cuda-compiler]" pytest pytest-xdist
	touch $@

gpu-compile: .venv-gpu/ready
	JAX_PLATFORMS=cpu .venv-gpu/bin/pytest -q -n 2 --confcutdir tests/gpu tests/gpu

# libtpu gets an environment of its own, and no network: by default it asks a cloud's metadata server.
.venv-tpu/ready: pyproject.toml
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/python -m pip install -q --no-compile -e ".[tpu,testing]" pytest pytest-xdist
	touch $@

tpu-compile: .venv-tpu/ready
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 unshare --map-root-user --net .venv-tpu/bin/pytest -q -n 2 -p no:cacheprovider tests/tpu
