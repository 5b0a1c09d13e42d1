# Each target installs what it needs on Debian or Ubuntu.
export PATH := $(HOME)/.cargo/bin:$(CURDIR)/target/tools/usr/bin:$(PATH):/usr/sbin:/sbin

.PHONY: demo build test lint bench microbench

demo: build
	target/release/rbc demo

build:
	scripts/setup build
	cargo build --locked --release

test:
	scripts/setup test
	cargo test --locked --workspace --no-fail-fast

lint:
	scripts/setup test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	git grep -lE '^#!.*(ba)?sh$$' | xargs shellcheck

bench: build
	scripts/setup bench
	benches/against-luks

microbench:
	scripts/setup build
	cargo bench --locked --bench core
