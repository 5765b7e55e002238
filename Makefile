PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadscope
TESTS_WITH_PROMETHEUS = $(shell grep -lwE 'import.*(scraped|Prometheus)' tests/telemetry/test_*.py)

.PHONY: up demo test test-prometheus3 test-launchers lint bench

up: .venv/installed
	@exec $(BIN)/promalloc up --rules rules/default.yaml $(ARGS)

demo: .venv/installed
	@exec $(BIN)/promalloc up --demo 20 --rules rules/default.yaml $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m tests.support.tools
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) --no-print-directory test-prometheus3)

test-prometheus3: .venv/installed-dev
	$(BIN)/python -m tests.support.tools prometheus3
	TEST_PROMETHEUS=prometheus3 $(PYTEST) $(or $(ARGS),$(TESTS_WITH_PROMETHEUS))

# PyTorch, Ray and Open MPI are too large for CI. The network namespace keeps them from every real host.
test-launchers: .venv/installed-dev .tools/launchers/installed
	$(BIN)/python -m tests.support.tools sshd mpirun
	unshare --net $$([ "$$(id -u)" = 0 ] || echo --map-current-user --keep-caps) $(BIN)/pytest tests/launchers $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs every benchmark, and fails at the end if any of them missed a target.
bench: .venv/installed-dev
	@failed=0; for each in isolation history revision speed jobs scale telemetry $(if $(TRACES),'packing $(TRACES)' 'waits $(TRACES)/queue') page_load exporter_cost; do \
		$(BIN)/python -m benchmarks.$$each || failed=1; \
	done; exit $$failed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "promalloc needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

# An editable install copies the shipped rules, so a change to them installs again.
.venv/installed-dev: pyproject.toml rules/default.yaml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch .venv/installed $@

.tools/launchers/installed: tests/launchers/requirements.txt
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
