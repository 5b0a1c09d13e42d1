# Each target installs what it needs on Debian or Ubuntu.
export PATH := $(HOME)/.cargo/bin:$(CURDIR)/target/tools/usr/bin:$(PATH):/usr/sbin:/sbin
# The newest PostgreSQL's programs are not on the path, and may not be there until the set-up has run.
WITH_POSTGRES = PATH=$$(ls -dv /usr/lib/postgresql/*/bin | tail -n 1):$$PATH

.PHONY: demo build test lint bench microbench

demo: build
	target/release/rbc demo

build:
	scripts/setup build
	cargo build --locked --release

test:
	scripts/setup test
	$(WITH_POSTGRES) cargo test --locked --workspace --no-fail-fast

lint:
	scripts/setup test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	git grep -lE '^#!.*(ba)?sh$$' | xargs shellcheck

bench: build
	scripts/setup bench
	benches/against-luks

microbench:
	scripts/setup build
	cargo bench --locked --bench core
