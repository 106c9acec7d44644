PYTHON ?= python3
# Set TORCH to pin a build, as in: make test TORCH=torch==2.13.0
TORCH ?=
BIN := .venv/bin

.PHONY: demo test lint docs test-gpu test-oldest

demo: .venv/.datasets
	$(BIN)/python examples/demo.py

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build

test-gpu: .venv/.test
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python examples/benchmarks/gpu.py

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint .ci/oldest.txt --editable '.[test]'
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/pip install --quiet '$(TORCH)')
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.datasets .venv/.examples .venv/.test .venv/.lint .venv/.docs: .venv/.%: .venv/.package
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
