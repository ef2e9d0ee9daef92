PYTHON ?= $(shell scripts/find-python)
BIN := .venv/bin
SEEDS ?= 0 1 2
STEPS ?= 36
COMPILE ?= --compile-bytecode

.PHONY: install system peers quickstart test test-quick test-slow test-user lint bench bench-turns bench-trials soak seeds
.PHONY: bench-audit bench-commands bench-serve miniwob warm rl-lag rl-ranks rl-ray rl-vllm test-gpu
.PHONY: tools test-install ci ci-test ci-compile

install: system .venv/installed

system:
	@PYTHON="$(PYTHON)" scripts/system-packages

# Debian's Python makes no virtual environment until `system` has run. With any other, -j overlaps the two.
CAN_VENV := $(shell $(PYTHON) -c 'import ensurepip' 2>/dev/null || echo system)

# uv installs many times as fast as pip.
UV := .venv-uv/bin/uv
$(UV): | $(CAN_VENV)
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

# uv reads none of pip's settings. So pip picks the build of torch, and does all if uv reaches no index.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
.venv/torch: constraints.txt | $(CAN_VENV)
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --no-compile --no-deps torch
	@touch $@

.venv/installed: pyproject.toml .venv/torch | $(UV)
	$(UV) pip install --quiet --python .venv $(COMPILE) --constraints constraints.txt --editable '.[train,dev]' || \
		$(PIP_INSTALL) --editable '.[train,dev]'
	@touch $@

peers: install .venv-harbor/installed .venv-peers/installed tools

tools: system
	@scripts/test-tools

# Harbor needs a newer Python, and pins packages of its own.
.venv-harbor/installed: pyproject.toml | $(UV)
	$$(scripts/find-python 12) -m venv --without-pip .venv-harbor
	$(UV) pip install --quiet --python .venv-harbor 'harbor==0.26.*' --editable .
	@touch $@

# OpenEnv needs an older MCP than Harbor and shellcamp do.
.venv-peers/installed: tests/support/peer-requirements.txt | $(UV)
	$(PYTHON) -m venv --without-pip .venv-peers
	$(UV) pip install --quiet --python .venv-peers --requirements $<
	@touch $@

quickstart: install
	@$(BIN)/shellcamp doctor >&2
	$(BIN)/shellcamp run quickstart --out runs/quickstart

# It needs Chromium; see docs/task-kinds.md.
miniwob: PORT ?= 8000
miniwob: install $(UV)
	UV=$(UV) PORT=$(PORT) scripts/with-miniwob \
		$(BIN)/shellcamp run miniwob --out runs/miniwob --set tasks.openenv.url=http://127.0.0.1:$(PORT)

TEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --dist loadgroup --no-loadscope-reorder
test: install
	$(TEST) -n 3 -m 'not slow'

test-quick: .venv/installed
	$(TEST) -n 2 --quick --timeout 180

# With -j, each step starts as soon as it can. The two steps of tests make up `test` between them.
ci: ci-test test-quick lint

ci-test: peers ci-compile
	$(TEST) -n 3 -m 'heavy and not slow' --durations=30

# Or each of pytest's workers would compile the same modules, at the same time.
ci-compile: .venv/installed
	$(BIN)/pytest -qq --collect-only

test-install: system
	PYTHON="$$(command -v $(PYTHON))" scripts/check-install

test-slow: peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/rl_step.py

bench-turns: install
	$(BIN)/python benchmarks/rl_turns.py

bench-commands: install
	$(BIN)/python benchmarks/commands.py $(if $(IMAGE),--image $(IMAGE))

bench-trials: peers
	$(BIN)/python benchmarks/trials.py

bench-serve: install .venv-peers/installed
	$(BIN)/python benchmarks/serve.py

# IMAGE needs bash, coreutils, git, python3 and pytest.
bench-audit: install
	$(BIN)/python benchmarks/audit.py --image $(or $(IMAGE),$(error name an image, as in IMAGE=base.tar))

# The sandbox tests once more, as an ordinary user. It needs root.
test-user: peers
	$(BIN)/python tests/support/programs/as_user.py 1 -m pytest -q -p no:cacheprovider -k "not docker" \
		$(addprefix tests/sandbox/,test_conformance.py native images) \
		$(addprefix tests/environments/terminal/,test_grading.py test_format.py test_tampering.py)

soak: install
	$(BIN)/python benchmarks/soak.py

seeds: install
	$(BIN)/python benchmarks/seeds.py $(SEEDS)

# The RL of the recipe families in other ways, each from a copy of one short SFT stage.
WARM = $(BIN)/shellcamp run families --set sft.demonstrations=72 --set sft.epochs=3 --set model.dtype=float32
RL = $(WARM) --out runs/$@ --set rl.steps=$(STEPS)
FROM_WARM = test -d runs/$@ || cp -r runs/warm runs/$@
GATE = $(BIN)/shellcamp compare runs/$@/eval/sft runs/$@/eval/rl --json | grep '"verdict": "pass"'

warm: install
	$(WARM) --out runs/warm --set rl=false

rl-lag: warm
	$(FROM_WARM)
	$(RL) --set rl.lag=2
	$(GATE)

rl-ranks: warm
	$(FROM_WARM)
	$(RL) --set learner.ranks=2 --set model.device=cpu
	$(GATE)

rl-ray: warm
	rm -rf runs/$@ && $(FROM_WARM)
	$(BIN)/python scripts/two_nodes.py runs/$@/rl/metrics.jsonl $$(($(STEPS) / 2)) $(RL)
	$(GATE)

# SHELLCAMP_VLLM names the program; docs/scaling-out.md says how to get one for a CPU, where adapters are slow.
rl-vllm: export VLLM_CPU_KVCACHE_SPACE ?= 2
rl-vllm: export VLLM_CPU_OMP_THREADS_BIND ?= nobind
rl-vllm: warm
	$(RL) --set sft=false --set model.name=$$(ls -d runs/warm/sft/step-*) --set tasks.limit=8 \
		--set model.device=cpu --set 'tasks.generate.unseen=[]' --set rl.steps=5 --set rl.groups=2 --set rl.group_size=4 \
		--set "vllm.command=['$(or $(SHELLCAMP_VLLM),vllm)']" \
		--set "vllm.arguments=['--enforce-eager', '--lora-target-modules', 'qkv_proj', 'o_proj', 'gate_up_proj', 'down_proj']"
	grep -oE '"(step|logprob_gap|probe_gap)": [^,}]*' runs/$@/rl/metrics.jsonl | paste - - -

test-gpu: install
	$(BIN)/pytest -q -k cuda
	$(BIN)/python benchmarks/gpu_step.py
