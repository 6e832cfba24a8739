PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
SEAWEED := $(CURDIR)/.venv/seaweedfs
WORKERS ?= 2
# A file stays whole on one worker, so the runs that its tests share are made only once.
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --dist loadfile
SIM_READY := .venv-sim/.ready
ON_SIM := .venv-sim/bin/python tests/sim/on.py
SIM_PYTEST := $(ON_SIM) python -m pytest -q -n $(WORKERS) --dist loadfile
# Importing the other files would take a good part of the time.
CUDA_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.cuda|on_cuda' tests | sort)
MOCKING_TESTS = $(shell grep -rliE --include='test_*.py' 'cuda|gpu|nccl' tests/unit | sort) \
	tests/system/first_use/test_odd_machines.py::test_nccls_files_go_with_the_ranks_that_had_mapped_them

.PHONY: demo install test test-slow test-all test-fast test-cuda test-sim test-sim-slow sim-coverage test-slurm
.PHONY: test-compat properties chaos lint docs bench

# pip would compile on one core, and the packages' own tests too. Like pip, we pass over the few
# files that are written for another Python.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[dev,docs,examples,streams,tensorboard,wandb,mlflow,mirror]"
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' .venv/lib || true
	touch $@

demo: $(READY)
	$(BIN)/tenure demo

# An S3 server for the mirror's tests, which are skipped without one.
$(SEAWEED):
	if command -v micromamba; then micromamba create -qy --override-channels -c conda-forge -p $@ seaweedfs; fi

# All that the tests, the lint and the manual need. Under `make -j2` the two go side by side.
install: $(READY) $(SEAWEED)

# The unit tests, the models, and one case of each promise in real runs.
test: $(READY) $(SEAWEED)
	$(PYTEST) -m "not slow and not slurm"

# What `test` leaves out: the further cases of those promises.
test-slow: $(READY) $(SEAWEED)
	$(PYTEST) -m "slow and not slurm"

test-all: $(READY) $(SEAWEED)
	$(PYTEST) -m "not slurm"

# Only the tests that start no run.
test-fast: $(READY) $(SEAWEED)
	$(PYTEST) tests/unit tests/models

test-cuda: $(READY)
	$(BIN)/pytest -q -rs -m cuda $(CUDA_TESTS)

# torch's CUDA build for the stand-in driver in tests/sim. All other packages are those of .venv.
$(SIM_READY): tests/sim/requirements.txt | $(READY)
	test -x .venv-sim/bin/python || $(BIN)/python -m venv --without-pip .venv-sim
	$(BIN)/python -m pip --python .venv-sim/bin/python install --quiet --no-compile -r $<
	$(BIN)/python tests/sim/borrow.py .venv-sim
	env -u SIM_REACHED PYTHONDONTWRITEBYTECODE= $(ON_SIM) python -c "import torch._dynamo"
	touch $@

test-sim: $(SIM_READY)
	$(SIM_PYTEST) -m "cuda and not slow" $(CUDA_TESTS)

test-sim-slow: $(SIM_READY)
	$(SIM_PYTEST) -m "cuda and slow" $(CUDA_TESTS)

# Lists the source's CUDA branches that no test reaches. After the tests on the driver come those
# that hide the GPUs or mock them, for the branches that need a missing or an odd one.
sim-coverage: export SIM_REACHED := $(CURDIR)/build/cuda-reached
sim-coverage: $(SIM_READY)
	mkdir -p build && rm -f $(SIM_REACHED)
	$(SIM_PYTEST) -m cuda $(CUDA_TESTS)
	$(BIN)/python tests/sim/site/cuda_branches.py $(SIM_REACHED) | tail -1
	PYTHONPATH=$(CURDIR)/tests/sim/site $(PYTEST) -m "not cuda" $(MOCKING_TESTS)
	$(BIN)/python tests/sim/site/cuda_branches.py $(SIM_REACHED)

# Needs root and Debian's slurm-wlm.
test-slurm: $(READY)
	$(BIN)/pytest -q -rs -m slurm tests/system/slurm

# conda-forge's Python with the oldest torch, and the newest Python that has a torch.
test-compat:
	tests/compat.sh oldest python=3.11 'pytorch=2.6.*=cpu*'
	tests/compat.sh newest python=3.14 'pytorch=*=cpu*'

properties: $(READY)
	$(BIN)/pytest -q -n $(WORKERS) --timeout 0 --hypothesis-profile long tests/models

chaos: $(READY)
	$(BIN)/python tests/support/chaos.py
	$(BIN)/python tests/support/chaos.py --nodes 3 --ranks 1 --faults 200
	$(BIN)/python tests/support/chaos.py --standby warm --faults 200
	$(BIN)/python tests/support/chaos.py --standby grown --nodes 2 --ranks 1 --faults 200
	$(BIN)/python tests/support/chaos.py --standby warm --kind streamed+sharded --nodes 3 --ranks 1 --faults 100
	$(BIN)/python tests/support/chaos.py --kind streamed --faults 200
	$(BIN)/python tests/support/chaos.py --kind streamed --nodes 3 --ranks 1 --faults 100
	$(BIN)/python tests/support/chaos.py --kind sharded --faults 200
	$(BIN)/python tests/support/chaos.py --kind script --faults 200
	$(BIN)/python tests/support/chaos.py --kind script --standby warm --nodes 2 --ranks 1 --faults 100
	$(BIN)/python tests/support/chaos.py --kind streamed+sharded --nodes 3 --ranks 1 --faults 100

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/site. A broken link or anchor fails the build.
docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[bench]"
	$(BIN)/python benchmarks/run.py
