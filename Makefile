# Each target sets up .venv first.
PYTHON ?= python3
BIN := .venv/bin
# Installing compiles nothing, so the first import must keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench soak gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(VIDEOS),"$$VIDEOS")

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 $(TESTS)

soak: .venv/installed
	$(BIN)/pytest -m long -s $(TESTS)

gpu: .venv/installed
	$(BIN)/pytest tests/test_gpu.py
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/build.py --only texts --device cuda
	$(BIN)/python benchmarks/build.py --only images --device cuda

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build

bench: .venv/peers
	$(BIN)/python benchmarks/peers $(BENCH)

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --requirement requirements.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@

.venv/peers: .venv/installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --requirement benchmarks/requirements.txt
	touch $@
