PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
EXTRA ?= dev
TESTS ?= --ignore tests/slow
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.ready
DEV := $(VENV)/.dev
# The models are tiny, so two processes of one thread beat one process of two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all test-oldest lint format

demo: $(READY)
	$(BIN)/strata localize openai-community/gpt2 --out gpt2-q25 --overwrite

test: $(DEV)
	$(PYTEST) $(TESTS)

test-all: $(DEV)
	STRATA_TEST_PROFILE=full $(PYTEST)

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt EXTRA=test TESTS="tests/model tests/kernels"

# mypy takes the package's name from its folder, so it gets a link with the right one.
lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	dir=$$(mktemp -d) && trap 'rm -r "$$dir"' EXIT && ln -s "$(CURDIR)" "$$dir/strata" && cd "$$dir" && \
		$(BIN)/mypy --config-file strata/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p strata

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable .
	touch $@

$(DEV): $(READY)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable ".[$(EXTRA)]"
	touch $@
