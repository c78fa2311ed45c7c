# Each target makes the virtual environment that it needs. Choose another Python with
# `make test PYTHON=python3.15 VENV=.venv-3.15`.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-quick lint benchmark benchmark-wide benchmark-h100

demo: $(VENV)/.with-gymnasium
	mkdir -p demo
	$(BIN)/mdpgrad sweep chain:10 --steps 20000 --step-size 1 --seeds 32 --barrier 0,0.01 \
		--log-steps --out demo/chain.nc --overwrite

test: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# The other tests, which tests/conftest.py lists. They take about twice as long.
test-slow: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# The tests marked `quick`, and those that tests/conftest.py lists.
test-quick: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m quick

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict --quiet

# Each script fails if a ratio misses its target, and the others still run.
benchmark: $(VENV)/.with-benchmark
	$(BIN)/python benchmarks/whole_jobs.py; jobs=$$?; $(BIN)/python benchmarks/run.py && exit $$jobs

benchmark-wide: export MDPGRAD_NO_CACHE = 1
benchmark-wide: $(VENV)/.with-benchmark
	-$(BIN)/python benchmarks/calls.py
	-$(BIN)/python benchmarks/wide_sweeps.py
	$(BIN)/python benchmarks/other_calls.py

# NVIDIA's compiler takes 6 GB, so it gets an environment of its own. It needs no GPU.
benchmark-h100:
	$(MAKE) .venv-h100/.with-cuda,gymnasium VENV=.venv-h100
	.venv-h100/bin/python benchmarks/h100.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
