PYTHON ?= python3
BIN := .venv/bin

# The tests start Python hundreds of times, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-xla test-cluster test-faults lint docs site bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/raybench run quickstart

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# torch-xla needs an older torch, so it has an environment of its own.
.venv-xla/installed: pyproject.toml constraints-xla.txt
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install --quiet --constraint constraints-xla.txt --editable '.[xla]' hypothesis pytest pytest-xdist
	touch $@

test-xla: .venv-xla/installed
	.venv-xla/bin/python -m pytest tests/xla --numprocesses 2 --dist loadfile --chips 1
	.venv-xla/bin/python -m pytest tests/xla --numprocesses 2 --dist loadfile --chips 4

test-cluster: install
	$(BIN)/python -m pytest tests/cluster

test-faults: install
	$(BIN)/python -m pytest tests/faults --numprocesses 2 --dist loadfile

.peers/installed: benchmarks/peers.txt | .venv/installed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .peers --requirement $<
	touch $@

# CASES picks some, as in `make bench CASES=lstm`. `search` runs only when it is named.
bench: .peers/installed
	PYTHONPATH=benchmarks:.peers $(BIN)/python -m versus $(CASES)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the reference from the code, and then builds the manual.
docs: install
	$(BIN)/python tools/reference.py
	$(MAKE) site

# Builds the manual into site/, and fails on a broken link. It changes no page, so the tests can still find a stale one.
site: install
	$(BIN)/mkdocs build --strict
