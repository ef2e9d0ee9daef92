PYTHON ?= $(shell scripts/find-python)
BIN := .venv/bin
SEEDS ?= 0 1 2

.PHONY: install system peers quickstart test test-user lint bench bench-trials soak seeds

install: system .venv/installed

system:
	@PYTHON="$(PYTHON)" scripts/system-packages

.venv/installed: pyproject.toml constraints.txt | system
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	@touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,bench]'
	@touch $@

peers: install .venv-harbor/installed
	@scripts/test-tools

# Harbor needs a newer Python, and pins packages of its own.
.venv-harbor/installed: pyproject.toml
	$$(scripts/find-python 12) -m venv .venv-harbor
	.venv-harbor/bin/python -m pip install --quiet 'harbor==0.26.*' --editable .
	@touch $@

quickstart: install
	@$(BIN)/shellcamp doctor >&2
	$(BIN)/shellcamp run quickstart --out runs/quickstart

test: install
	$(BIN)/pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install .venv/installed-bench
	$(BIN)/python benchmarks/rl_step.py

bench-trials: peers
	$(BIN)/python benchmarks/trials.py

# The sandbox tests once more, as an ordinary user. It needs root.
test-user: peers
	cd tests && ../$(BIN)/python as_user.py 1 -m pytest -q -p no:cacheprovider -k "not docker" \
		test_sandbox.py test_native.py test_grading.py test_format.py test_images.py test_tampering.py

soak: install
	$(BIN)/python benchmarks/soak.py

seeds: install
	$(BIN)/python benchmarks/quickstart_seeds.py $(SEEDS)
