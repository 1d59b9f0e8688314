# make drill          kill a job in mid-generation and prove that it recovers
# make test           the quick tests, which need only Python
# make test PEERS=1   all the tests: the slow ones too, and those with the real torch, Ray, SeaweedFS and the rest
# make test-newest    the core tests on the newest Python and PostgreSQL
# make test-gym       the NeMo Gym adapter, on the same Python, with the real Gym and vLLM
# make test-vllm      the vLLM plug-in in the real vLLM, on both of its model runners
# make test-verl      the verl plug-in, in an environment of its own, with the real verl on Ray
# make test-async     asynchronous trainers going forward after a kill: verl's, TRL's and the example's
# make test-old-trl   the TRL plug-in on older versions of TRL and transformers
# make test-clients   the gateway under Inspect, verifiers and three agent libraries, on the real vLLM
# make soak           ten million simulated steps (SEED=... for others), a crash at each step, and all tests at length
# make bench          the benchmarks, against their peers
# make schema         write migrations/schema.sql again, after a change to the migrations
# make lint           ruff and mypy

VENV = .venv
PYTHON = $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
# 15 or 18 runs the tests on conda-forge's build of that version. Empty takes what the embedded server would.
POSTGRESQL =
# More than there are cores, because many tests mostly wait.
WORKERS = 4
TESTS = tests
CORE_TESTS = tests/migration tests/compatibility tests/unit/core tests/unit/stores $(addprefix tests/integration/,\
	postgres/test_protocol.py postgres/test_journal.py postgres/test_wire.py client/test_client_calls.py \
	client/test_client_concurrency.py collector/test_gc.py audit/test_views.py)
VERL_TESTS = tests/integration/verl
SEED = 0
STEPS = 10000000
# Further arguments for the drill, the simulator or pytest.
ARGS =

BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# pip takes minutes over the peers' hundreds of packages.
INSTALL_MANY = $(INSTALL) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python
FETCH = $(BIN)/python -m tests.support.tools
WITH_PEERS = $(filter-out 0,$(PEERS))
MARKS = not peers and not slow
# OpenMP's threads would spin on cores that the other workers need.
PYTEST = $(if $(POSTGRESQL),PREFIX_LEDGER_PG_BIN="$$PWD/.tools/postgresql-$(POSTGRESQL)/bin") \
	PATH="$$(cd $(BIN) && pwd):$$PATH" OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: bench drill test test-newest soak test-gym test-vllm test-verl test-async test-old-trl test-clients lint schema newest peers tools
.NOTPARALLEL:
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

drill: $(VENV)/.base
	$(BIN)/prefix-ledger drill $(ARGS)

# With the peers there are two sessions: the workers of the second have only loopback for a network, so everything that
# they need is fetched first. pytest exits with 5 where TESTS has nothing for one of the two.
test: $(VENV)/.test $(if $(WITH_PEERS),$(VENV)/.peers tools)
	$(if $(POSTGRESQL),$(FETCH) postgresql-$(POSTGRESQL))
ifeq ($(WITH_PEERS),)
	$(PYTEST) -m "$(MARKS)" $(ARGS) $(TESTS)
else
	$(PYTEST) -m "not isolated" $(ARGS) $(TESTS); open=$$?; \
	$(PYTEST) -m isolated $(ARGS) $(TESTS); case $$open$$? in 00|05|50) ;; *) exit 1;; esac
endif

newest: $(VENV)/.base
	$(FETCH) python3.13
	$(MAKE) .venv-newest/.gym VENV=.venv-newest PYTHON=.tools/python3.13/bin/python3.13

test-newest: newest
	$(MAKE) test VENV=.venv-newest POSTGRESQL=18 PEERS= TESTS="$(CORE_TESTS)"

test-gym: newest $(VENV)/.peers tools
	$(MAKE) test VENV=.venv-newest POSTGRESQL=18 PEERS= TESTS=tests/integration/gym
	$(MAKE) test VENV=.venv-newest POSTGRESQL=18 PEERS= MARKS=isolated WORKERS=0 TESTS=tests/integration/gym
	.venv-newest/bin/python -m benchmarks --tiny sealing

test-vllm: $(VENV)/.peers tools
	$(FETCH) triton
	$(MAKE) test PEERS= MARKS=isolated WORKERS=0 TESTS="$(wildcard tests/integration/vllm/*.py)"

test-verl:
	$(MAKE) .venv-verl/.verl VENV=.venv-verl
	$(MAKE) test VENV=.venv-verl PEERS= MARKS=isolated WORKERS=0 TESTS="$(VERL_TESTS)"

test-async: $(VENV)/.peers
	$(FETCH) triton
	SOAK=1 $(MAKE) test PEERS=1 WORKERS=1 ARGS='-k "redo and (async or timed)"' \
		TESTS="tests/acceptance/training tests/integration/layer tests/integration/trl"
	$(MAKE) test-verl VERL_TESTS=tests/integration/verl/test_verl_redo.py

# Each goes in a folder of its own, ahead of the newest: the oldest TRL with private hooks, the oldest with the
# asynchronous trainer, and what the extra resolves to beside vLLM 0.32 and beside Unsloth.
old_trl = rm -rf $(VENV)/old-trl && $(INSTALL) --no-deps --target $(VENV)/old-trl $(1) && \
	OLDEST_TRL="$$(cd $(VENV)/old-trl && pwd)" $(MAKE) test PEERS= MARKS=isolated WORKERS=2 ARGS='$(3)' \
	TESTS="$(addprefix tests/integration/trl/test_,$(addsuffix .py,$(2)))"

test-old-trl: $(VENV)/.peers tools
	$(call old_trl,"trl==1.16.*",kills changes stock earlier_release vllm)
	$(call old_trl,"trl==1.20.*",async earlier_release)
	$(call old_trl,"trl==1.21.*" "transformers==5.19.*",kills,-k "not processes")
	$(call old_trl,"trl==1.15.*" "transformers==5.17.*" "datasets==4.8.*" "huggingface-hub<2",public_hooks)

test-clients: $(VENV)/.peers tools
	$(FETCH) agents verifiers
	$(MAKE) test PEERS= MARKS=isolated WORKERS=0 TESTS=tests/integration/gateway/soak_clients.py

soak: $(VENV)/.test newest test-vllm test-old-trl test-verl test-clients
	$(BIN)/python -m tests.simulation --seed $(SEED) --steps $(STEPS) $(ARGS)
	$(BIN)/python -m tests.simulation --seed $(SEED) --crash-everywhere $(ARGS)
	$(BIN)/python -m tests.simulation --seed $$(($(SEED) + 1)) --crash-everywhere $(ARGS)
	SOAK=1 $(MAKE) test PEERS=1 ARGS=--timeout=3600
	.venv-newest/bin/mypy --follow-untyped-imports --follow-imports=silent .typing/library/prefix_ledger/integrations/gym

bench: $(VENV)/.peers newest
	$(BIN)/python -m benchmarks --gym-python .venv-newest/bin/python $(ARGS)

peers: $(VENV)/.peers tools

lint: $(VENV)/.peers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

schema: $(VENV)/.base
	$(BIN)/python -m tests.support.current_schema

tools: $(VENV)/.base
	$(FETCH)

# pip comes last, so its presence shows that the environment was finished.
$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: name one with PYTHON=..." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[embedded]"
	@touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[embedded,dev,s3,served]"
	@touch $(VENV)/.base $@

# torch goes first and by its exact version, or the extras would pull in whichever is newest.
$(VENV)/.peers: pyproject.toml | $(BIN)/pip
	$(INSTALL) --no-deps torch==2.13.0
	$(INSTALL_MANY) --editable ".[embedded,dev,s3,served,transformers,ray,transferqueue,trl,peers]"
	@touch $(VENV)/.base $(VENV)/.test $@

# Gym goes in beside the base install, so this fails if their version ranges do not meet.
$(VENV)/.gym: pyproject.toml | $(BIN)/pip
	$(INSTALL_MANY) --editable ".[embedded,dev,s3,served,gym]"
	@touch $(VENV)/.base $(VENV)/.test $@

# verl needs an older transformers than the peers have. Its wheel has a package `tests`, which would hide ours.
$(VENV)/.verl: pyproject.toml | $(BIN)/pip
	$(INSTALL) --no-deps torch==2.13.0
	$(INSTALL_MANY) --editable ".[embedded,dev,verl]"
	rm -rf $(VENV)/lib/python*/site-packages/tests
	@touch $(VENV)/.base $(VENV)/.test $@
