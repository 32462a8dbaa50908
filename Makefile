PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH):/usr/sbin

NEED := @scripts/need-packages
WITH_PERF := @scripts/with-perf-access
SCHEDULER := avxsched/scheduler
C_SOURCES = $$(find avxkit avxsched benchmarks examples -name target -prune -o -name '*.[ch]' -print)

.PHONY: rust demo test test-guest test-tools benchmark-tools build scheduler wheel lint format

demo: build
	$(NEED) scripts/demo.packages
	$(WITH_PERF) $(BIN)/python -m scripts.demo demo

test: test-tools
	$(WITH_PERF) $(BIN)/pytest -n 2 --dist loadgroup

test-guest: test-tools
	$(BIN)/pytest tests/guest

test-tools: build scheduler
	$(NEED) scripts/demo.packages $$(find tests -name '*.packages')

benchmark-tools: test-tools
	$(NEED) benchmarks/*.packages

rust:
	@scripts/need-rust

.venv/ready: requirements-dev.txt
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || echo python3-venv | scripts/need-packages -
	@echo "Installing the development tools into a virtual environment, .venv"
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/pip install -q -r requirements-dev.txt
	@touch $@

build: rust .venv/ready
	@command -v cc >/dev/null || printf 'gcc\nlibc6-dev\n' | scripts/need-packages -
	@echo "Building avxkit, and installing it and its Python libraries into .venv"
	@$(BIN)/pip install -q --no-build-isolation --config-settings editable_mode=compat -e .
	@$(BIN)/python -m compileall -q -x /target/ avxkit avxscan avxprof annotate avxsched
	@$(BIN)/python -m scripts.manuals .venv/share

scheduler: rust
	$(NEED) $(SCHEDULER)/build.packages
	$(MAKE) -C $(SCHEDULER)

wheel: build scheduler
	@$(BIN)/pip install -q -r requirements-wheel.txt
	$(NEED) scripts/demo.packages scripts/wheel.packages tests/guest/guest.packages
	$(MAKE) -C $(SCHEDULER) static
	scripts/wheel
	$(WITH_PERF) $(BIN)/pytest -q tests/e2e/check_wheel.py

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run -Werror $(C_SOURCES)
	cd native && cargo fmt --check && cargo clippy -q --locked --all-targets -- -D warnings
	cd native/fuzz && cargo fmt --check && cargo clippy -q --locked --target-dir ../target -- -D warnings
	$(NEED) $(SCHEDULER)/build.packages
	$(MAKE) -C $(SCHEDULER) lint

format: .venv/ready
	$(BIN)/ruff check -q --fix-only .
	$(BIN)/ruff format -q .
	$(BIN)/clang-format -i $(C_SOURCES)
	cd native && cargo fmt
	cd native/fuzz && cargo fmt
