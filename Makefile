PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: test test-oldest demo bench

$(BIN)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "torch==2.13.0" --editable ".[dev,onnx,benchmark,trainers]"
	touch $@

test: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses 2

# The oldest release of each dependency that pyproject.toml allows. PyTorch's build with CUDA takes several GB.
test-oldest: $(BIN)/.installed
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --requirements pyproject.toml --extra onnx
	$(BIN)/uv pip install --quiet --python .venv-oldest --editable . onnxruntime openpyxl pytest pytest-xdist setuptools
	.venv-oldest/bin/pytest --quiet --numprocesses 2 --disable-warnings --ignore tests/test_trainers.py

demo: $(BIN)/.installed
	$(BIN)/python examples/digits.py

bench: $(BIN)/.installed
ifeq ($(DEVICE),cpu)
	$(BIN)/python benchmarks/suite.py
endif
	$(BIN)/python benchmarks/long.py --device $(DEVICE)
