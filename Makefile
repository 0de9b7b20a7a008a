PYTHON ?= python3
BIN := .venv/bin
FAULTS ?= 10000
# With the lock as constraints, `make run` gets the tested versions without the test tools.
# Compiling every module ahead would take longer than the rest of the installation.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint requirements.lock
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "tailrace needs Python 3.11 or later, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
	echo "Name a newer one, as in: make $(or $(MAKECMDGOALS),run) PYTHON=python3.12"; \
	exit 1; } >&2

.PHONY: run test lint bench soak fuzz lock
.NOTPARALLEL:
# Without its bytecode, each of the many processes that the tests start would compile every library again.
unexport PYTHONDONTWRITEBYTECODE

# `exec` leaves no shell between make and the launcher to swallow a signal.
run: .venv/installed-run
	@exec $(BIN)/python -m deploy.demo

# Most tests wait rather than compute, so there are more test processes than cores. The real vLLM
# and systemd come afterwards, with a core each, since they would push the others into their timeouts.
test: lint
	$(BIN)/pytest -n 4 --dist loadgroup --ignore tests/real --ignore tests/system
	$(BIN)/pytest -n 2 --dist loadgroup tests/real tests/system

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The interpreter's build changes tailrace's figures, so an optimised one is sought unless PYTHON is named.
ifneq ($(filter bench,$(MAKECMDGOALS)),)
BENCH_PYTHON := $(or $(if $(filter file,$(origin PYTHON)),$(shell $(PYTHON) tests/bench/pythons.py)),$(PYTHON))
endif
# The interpreter is in the file's name, so that choosing another makes the environment anew.
BENCH_INSTALLED := .venv-bench-tailrace/installed-$(subst /,-,$(BENCH_PYTHON))

# BENCH_PEERS_BIN names a folder that already has the peers' programs.
bench: $(BENCH_INSTALLED) $(if $(BENCH_PEERS_BIN),,.venv-bench/installed)
	.venv-bench-tailrace/bin/python -m tests.bench $(ARGS)

$(BENCH_INSTALLED): PYTHON := $(BENCH_PYTHON)
$(BENCH_INSTALLED): pyproject.toml requirements.lock
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv --clear .venv-bench-tailrace
	.venv-bench-tailrace/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--constraint requirements.lock --editable '.[dev,grpc]'
	@touch $@

.venv-bench/installed: tests/bench/requirements.txt
	@echo "Installing the benchmark's peers into .venv-bench"
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

soak: .venv/installed-dev
	TEST_CHAOS_FAULTS=$(FAULTS) $(BIN)/pytest -q -n 4 tests/chaos
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv-fuzz/installed
	.venv-fuzz/bin/python -m tests.fuzz events $(ARGS)
	.venv-fuzz/bin/python -m tests.fuzz chunks $(ARGS)

# atheris has wheels for few platforms, so it stays out of the lock and of .venv.
.venv-fuzz/installed: pyproject.toml requirements.lock
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv-fuzz
	.venv-fuzz/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--constraint requirements.lock --editable . 'atheris>=3,<4'
	@touch $@

# Keeps the pins that still fit pyproject.toml; ARGS=--upgrade moves them all.
lock:
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/python -m pip install --quiet --disable-pip-version-check uv
	.venv-lock/bin/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock $(ARGS)

.venv/installed-run: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing tailrace into .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing tailrace and its test tools into .venv"
	@$(INSTALL) --editable '.[dev,grpc,otel]'
	@touch $@ .venv/installed-run

# pip is the last thing that venv writes, so an interrupted creation is tried again.
$(BIN)/pip:
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv
