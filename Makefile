PYTHON ?= python3
# pip compiles what it installs, but not this checkout, which each process would then compile again.
unexport PYTHONDONTWRITEBYTECODE
PROTOC = .venv-oldest/bin/python -m grpc_tools.protoc -Iproto proto/ttp/wire/*.proto

.PHONY: demo test test-slow test-thorough test-clusters simulation lint proto check-proto test-oldest check-install bench-all bench bench-gpu chaos

demo: .venv/ready
	.venv/bin/ttp demo

test: .venv/ready
	.venv/bin/pytest -q -n 3

test-slow: .venv/ready
	.venv/bin/pytest -q -n 3 --one-each

test-thorough: .venv/ready
	.venv/bin/pytest -q -n 2 -m "repeats or thorough" --thorough

# Real Slurm, Ray, Kubernetes, Prometheus and Chromium, as root, where nothing but loopback can be reached.
test-clusters: .venv-clusters/ready
	PATH="$(CURDIR)/.venv-clusters/programs/bin:$$PATH" unshare --net sh -ec \
		'ip link set lo up; ip address add 127.0.0.2/8 dev lo; exec "$$@"' sh \
		.venv-clusters/bin/pytest -q -n 2 --dist loadgroup tests/clusters $(ARGS)

simulation: .venv/ready
	cd tests && ../.venv/bin/python -m simulation $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

proto: .venv-oldest/ready
	$(PROTOC) --python_out=. --pyi_out=.

check-proto: .venv-oldest/ready
	rm -rf build/proto && mkdir -p build/proto
	$(PROTOC) --python_out=build/proto --pyi_out=build/proto
	for file in build/proto/ttp/wire/*; do diff $$file $${file#build/proto/} || exit 1; done

# The control plane on the oldest gRPC and protobuf, with no torch installed.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -q tests/control

check-install:
	PYTHON=$(PYTHON) bash .ci/check-install

bench-all: .venv-bench/ready
	.venv-bench/bin/python benchmarks/everything.py $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/recovery.py $(ARGS)

# With the Python on the path, which must have ttp and a CUDA build of torch.
bench-gpu:
	$(PYTHON) benchmarks/gate.py
	$(PYTHON) benchmarks/recovery.py --device cuda --models once --faults kill --systems ttp torchrun $(ARGS)

# One of the others, as in bench-transfer.
bench-%: .venv-bench/ready
	.venv-bench/bin/python benchmarks/$*.py $(ARGS)

chaos: .venv/ready
	.venv/bin/ttp chaos $(ARGS)

.venv/ready: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -r $< -e .
	touch $@

.venv-oldest/ready: proto/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -r $< -e .
	touch $@

.venv-clusters/ready: tests/clusters/requirements.txt tests/clusters/install pyproject.toml
	$(PYTHON) -m venv .venv-clusters
	.venv-clusters/bin/pip install -q $$(grep ^torch== requirements-dev.txt) -r $< -e '.[torch]'
	tests/clusters/install $(CURDIR)/.venv-clusters/programs
	touch $@

.venv-bench/ready: benchmarks/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q $$(grep ^torch== requirements-dev.txt) -r $< -e '.[lightning,huggingface]'
	# Its wheels are tagged for a newer glibc than its in-process part needs, which is pure Python.
	.venv-bench/bin/pip install -q --upgrade --no-deps --only-binary=:all: --platform manylinux_2_39_$$(uname -m) \
		--target .venv-bench/nvrx nvidia-resiliency-ext==0.6.0
	touch $@
