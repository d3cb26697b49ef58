PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# cli/ and migrations/ install inside the package, so the checkers get the tree as installed.
TREE := build/tree

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: demo test test-full lint benchmark proto

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2

test-full: $(VENV)/.installed-dev
	$(BIN)/pytest --full

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -R buildcache $(TREE) && cp -R cli migrations $(TREE)/buildcache
	cd $(TREE) && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache -p buildcache
	cd $(TREE) && $(BIN)/lint-imports --no-cache --no-logo $(CURDIR)/pyproject.toml

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

# Generated code needs a protobuf at least as new as its generator, so this is our oldest.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.75.1
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
		buildcache/model/root.proto buildcache/ge/ge.proto

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[dev]"
	touch $@ $(VENV)/.installed
