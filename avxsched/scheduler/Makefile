PREFIX ?= /usr/local
# The command that the service runs: the one on PATH, or else this checkout's.
AVXSCHED ?= $(or $(shell command -v avxsched),$(wildcard $(abspath ../../.venv/bin/avxsched)))
BUILD ?= target
# A wheel brings a loader of its own, which `avxsched start` finds where it is.
SHIPPED = $(wildcard ../_built/avxsched-loader)
LOADER = $(BUILD)/release/avxsched-loader
UNIT = $(DESTDIR)$(PREFIX)/lib/systemd/system/avxsched.service
# Of the command, this package and the folders above them: the first that a user can change.
FIRST_PATH_NOT_ROOTS = for path in "$(AVXSCHED)" "$$(realpath "$(AVXSCHED)")" "$(CURDIR)"; do \
	while [ "$$path" != / ] && [ "$$path" != . ]; do \
		find -H "$$path" -maxdepth 0 \( ! -uid 0 -o -perm -o+w ! -perm -1000 \); \
		path=$$(dirname "$$path"); \
	done; done | head -n 1

.PHONY: all static lint install

all:
	@command -v cargo >/dev/null || { echo "The loader needs Rust: see https://rustup.rs"; exit 2; }
	cargo build -q --release --locked --target-dir "$(BUILD)"

# For the wheel, which must not depend on this machine's glibc or libelf.
static:
	cargo rustc -q --release --locked --target-dir "$(BUILD)" -- -C target-feature=+crt-static \
		$$(pkg-config --static --libs-only-l libelf)
	install -D "$(LOADER)" "$(BUILD)/static/avxsched-loader"

lint:
	cargo fmt --check
	cargo clippy -q --release --locked -- -D warnings

# Does not rebuild, because root often has no cargo.
install:
	@test -n "$(AVXSCHED)" || { echo "avxsched is not on PATH: add AVXSCHED=/path/to/it"; exit 2; }
ifeq ($(SHIPPED),)
	@test -x "$(LOADER)" || { echo "$(LOADER) is not built: run make without install first"; exit 2; }
	install -D "$(LOADER)" "$(DESTDIR)$(PREFIX)/bin/avxsched-loader"
endif
	@exposed=$$(test -n "$(DESTDIR)" || $(FIRST_PATH_NOT_ROOTS)); \
	if [ -n "$$exposed" ]; then \
		echo "The systemd unit is left out: it would run avxkit as root, and" \
			"others can change $$exposed. For the service, install avxkit as root."; \
	else \
		install -v -D -m 644 avxsched.service "$(UNIT)" && \
		sed -i 's|^ExecStart=avxsched|ExecStart="$(AVXSCHED)"|' "$(UNIT)"; \
	fi
