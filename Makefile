PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed node_modules/.package-lock.json
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/node_modules/.bin:$(PATH)
OFFLINE := $(BIN)/python -m routed.offline

.PHONY: install test quick lint demo synth bench lock

install: $(READY)

.venv/.installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $$(grep '^uv==' requirements.lock)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.lock -e .
	touch $@

node_modules/.package-lock.json: package-lock.json
	npm ci --silent --ignore-scripts

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy constructs/routed app.py demo.py bench
	for entry in functions/*/registry.py; do \
		MYPYPATH=$$(dirname $$entry) $(BIN)/mypy $$entry || exit 1; \
	done

test: lint
	$(BIN)/pytest -n 4 --dist loadfile

quick: $(READY)
	$(BIN)/pytest -q -n 2 functions $(addprefix tests/,registry runtime plan dead_letters testing test_layout.py)

demo: $(READY)
	$(BIN)/python demo.py

synth: $(READY)
	$(OFFLINE) cdk synth --quiet

bench: $(READY)
	$(OFFLINE) $(BIN)/python -m bench

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group contributor \
		--no-header --no-annotate pyproject.toml -o requirements.lock
