# Each target sets up what it needs. For another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 6

# The tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

LOCK := requirements.lock
# LiteLLM's proxy pins its own dependencies, so the tests run it in an environment of its own.
LITELLM_LOCK := requirements-litellm.lock
OWN_UV := .venv-uv/bin/uv
UV ?= $(or $(shell command -v uv),$(OWN_UV))
NEED_UV := $(filter $(OWN_UV),$(UV))
# The lock fixes the version and hash of whatever is installed; each target picks its own part of it.
INSTALL := $(UV) pip install --quiet --python $(VENV) --constraints $(LOCK) --build-constraints $(LOCK) --editable
COMPILE := $(UV) pip compile --quiet --universal --generate-hashes --python-version 3.11 --custom-compile-command 'make lock'
HAS_POSTGRES := $(VENV)/bin/python -c 'from holdkeeper.local.binaries import system_binaries; exit(not system_binaries())'
# Between them, these use every dependency.
LOWEST_TESTS := tests/cli/test_start.py tests/daemon/test_logs.py tests/daemon/test_metrics.py tests/policy/test_runner.py \
	tests/client/test_outages.py \
	tests/server/test_keys_and_routes.py tests/server/test_limits.py \
	tests/llm/test_replies.py tests/llm/test_metered_client.py::test_a_client_needs_no_sdk \
	tests/audit/test_verify.py::test_a_progress_bar_shows_on_a_terminal_and_nowhere_else \
	tests/cli/test_ledger_commands.py::test_budget_set_mirrors_the_python_call \
	tests/cli/test_ledger_commands.py::test_grant_and_adjust_take_negative_amounts_and_say_when_they_replay \
	tests/db/test_bad_input.py::test_an_error_names_the_option_if_that_was_used \
	tests/db/test_bad_input.py::test_an_unknown_parameter_is_named \
	tests/web/test_server.py::test_bad_addresses_get_a_page_that_names_the_cause

.PHONY: demo test test-lowest lint chaos bench lock postgres

demo: postgres
	@$(VENV)/bin/holdkeeper demo

test: $(VENV)/.dev $(VENV)-litellm/.installed postgres
	$(VENV)/bin/python -m pytest --numprocesses $(WORKERS) $(ARGS)

# The oldest release of each dependency that pyproject.toml allows. Where a compiled one has no wheel, the oldest that has.
test-lowest: postgres
	@$(PYTHON) -m venv --clear --without-pip $(VENV)-lowest
	$(UV) pip install --quiet --python $(VENV)-lowest --resolution lowest-direct \
		--only-binary psutil,httptools,uvloop,pydantic-core --editable '.[llm,server,ui]'
	$(UV) pip install --quiet --python $(VENV)-lowest --group test
	$(VENV)-lowest/bin/python -m pytest --numprocesses $(WORKERS) $(LOWEST_TESTS) $(ARGS)

# mypy reads the types of the postgres extra.
lint: $(VENV)/.dev $(VENV)/.postgres
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict src
	for example in $(sort $(dir $(wildcard examples/*/*.py))); do $(VENV)/bin/mypy --strict $$example || exit; done
	$(VENV)/bin/lint-imports

chaos: $(VENV)/.dev postgres
	PYTHONPATH=tests $(VENV)/bin/python -m chaos $(if $(SEED),--seed $(SEED)) $(if $(MINUTES),--minutes $(MINUTES))

bench: $(VENV)/.dev postgres
	PYTHONPATH=tests $(VENV)/bin/python -m bench $(ARGS)

# Keeps the versions already locked; ARGS=--upgrade moves them on.
lock: | $(NEED_UV)
	$(COMPILE) --all-extras --group dev --group build --output-file $(LOCK) pyproject.toml $(ARGS)
	$(COMPILE) --group litellm --group build --output-file $(LITELLM_LOCK) pyproject.toml $(ARGS)

postgres: $(VENV)/.core
	@$(HAS_POSTGRES) || $(MAKE) --no-print-directory $(VENV)/.postgres

$(VENV)/.core: pyproject.toml $(LOCK) | $(VENV)/pyvenv.cfg $(NEED_UV)
	@echo 'Installing holdkeeper into $(VENV)'
	@$(INSTALL) .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	@echo 'Installing the development tools into $(VENV)'
	@$(INSTALL) '.[llm,server,ui]' --group dev
	@touch $@

$(VENV)/.postgres: $(VENV)/.core
	@$(INSTALL) '.[postgres]'
	@touch $@

$(VENV)-litellm/.installed: pyproject.toml $(LITELLM_LOCK) | $(NEED_UV)
	@echo "Installing LiteLLM's proxy into $(VENV)-litellm"
	@$(PYTHON) -m venv --without-pip $(VENV)-litellm
	@$(UV) pip install --quiet --python $(VENV)-litellm --constraints $(LITELLM_LOCK) --build-constraints $(LITELLM_LOCK) \
		--editable . --group litellm
	@touch $@

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("holdkeeper needs Python 3.11 or later; name one, as in: make PYTHON=python3.13")'
	@$(PYTHON) -m venv --without-pip $(VENV)

# Some Pythons come with pip but cannot put it in a virtual environment, and some the other way round.
$(OWN_UV):
	@echo 'Installing uv into .venv-uv'
	@if $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		PIP_ROOT_USER_ACTION=ignore $(PYTHON) -m pip install --quiet --upgrade --target .venv-uv 'uv>=0.9'; \
	else \
		$(PYTHON) -m venv .venv-uv && .venv-uv/bin/python -m pip install --quiet 'uv>=0.9'; \
	fi
