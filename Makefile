PYTHON ?= $(if $(shell command -v python3.15),python3.15,python3)
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

IS_SUPPORTED := -c "import sys; sys.exit(sys.version_info < (3, 15))"

.PHONY: demo test test-arm lint bench FORCE

# Stream text from GPT-2. The first run fetches its weights and compiles the kernels.
demo: $(VENV)/installed-cpu
	@$(BIN)/minigpt generate "The best thing about AI is its ability to" --max-tokens 100 --echo

test: $(VENV)/installed-dev
	$(BIN)/pytest --ignore=tests/comparison $(ARGS)

# Run the NEON kernels under QEMU: see docs/contributing.md.
test-arm: $(VENV)/pyvenv.cfg
	PYTHON=$(BIN)/python .ci/test-arm

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Time minigpt beside whichever peers are set up: see docs/benchmarks.md.
bench: $(VENV)/installed-cpu $(VENV)/installed-plots
	$(BIN)/python -m benchmarks.inference $(ARGS)

# An environment of an older Python is not replaced: it may hold packages that its owner installed.
$(VENV)/pyvenv.cfg: FORCE
	@if [ -e $@ ]; then \
		$(BIN)/python $(IS_SUPPORTED) || { \
			echo "error: $(VENV) has no Python 3.15 or later: delete it, or try make VENV=.venv-3.15" >&2; exit 1; }; \
	else \
		$(PYTHON) $(IS_SUPPORTED) || { \
			echo "error: PYTHON=$(PYTHON) is not Python 3.15 or later: try make PYTHON=/path/to/python3.15" >&2; exit 1; }; \
		$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }; \
	fi

$(VENV)/installed-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
