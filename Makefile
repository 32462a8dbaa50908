PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH):/usr/sbin

NEED := @scripts/need-packages
WITH_PERF := @scripts/with-perf-access
SCHEDULER := avxsched/scheduler
C_SOURCES = $$(find avxkit avxsched benchmarks examples -name target -prune -o -name '*.[ch]' -print)

.PHONY: compilers demo test test-guest test-tools test-wheel benchmark-tools native commands build \
	scheduler wheel lint format

demo: commands
	$(NEED) scripts/demo.packages
	$(WITH_PERF) $(BIN)/python -m scripts.demo demo

# Only the tested crate is compiled again, and with no optimization.
test: test-tools
	cd native && cargo test -q --release --lib -p avxkit-core --config profile.release.package.avxkit-core.opt-level=0
	$(WITH_PERF) scripts/run-tests

test-guest: test-tools
	$(BIN)/pytest tests/guest

test-wheel: wheel test-tools
	$(WITH_PERF) $(BIN)/pytest -q tests/e2e/check_wheel.py

test-tools: build scheduler
	$(NEED) scripts/demo.packages $$(find tests -name '*.packages')

benchmark-tools: test-tools
	$(NEED) benchmarks/*.packages

compilers:
	@scripts/need-rust
	@command -v cc >/dev/null || printf 'gcc\nlibc6-dev\n' | scripts/need-packages -

.venv/has-build: requirements-build.txt
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || echo python3-venv | scripts/need-packages -
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/pip install -q -r $<
	@touch $@

.venv/has-%: requirements-%.txt .venv/has-build
	@echo "Installing the tools of $< into .venv"
	@$(BIN)/pip install -q -r $<
	@touch $@

native:
	@scripts/with-progress native env -C native cargo build --release --locked

commands: compilers
	@$(MAKE) -s -j 2 native .venv/has-build
	@echo "Installing avxkit and its Python libraries into .venv"
	@# Python would prefer a module that is named for its own version to the one that is built.
	@rm -f avxkit/binary/native.*.so avxprof/native.*.so avxscan/targets/native.*.so
	@$(BIN)/pip install -q --no-build-isolation --config-settings editable_mode=compat -e .
	@$(BIN)/python -m compileall -q -x /target/ avxkit avxscan avxprof annotate avxsched

build: commands .venv/has-dev
	@$(BIN)/python -m scripts.manuals .venv/share

scheduler: compilers
	$(NEED) $(SCHEDULER)/build.packages
	$(MAKE) -C $(SCHEDULER)

wheel: compilers .venv/has-wheel
	$(NEED) $(SCHEDULER)/build.packages scripts/wheel.packages
	@scripts/wheel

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

format: .venv/has-dev
	$(BIN)/ruff check -q --fix-only .
	$(BIN)/ruff format -q .
	$(BIN)/clang-format -i $(C_SOURCES)
	cd native && cargo fmt
	cd native/fuzz && cargo fmt
