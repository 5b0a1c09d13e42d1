# Each target installs what it needs on Debian or Ubuntu.
TOOLS = $(CURDIR)/target/tools
export PATH := $(HOME)/.cargo/bin:$(TOOLS)/usr/bin:$(PATH):/usr/sbin:/sbin:$(TOOLS)/helm/bin:$(TOOLS)/deny/bin:$(TOOLS)/sbin:$(TOOLS)/stores/bin:$(TOOLS)/restic/bin
# The newest PostgreSQL's programs are not on the path, and may not be there until the set-up has run.
WITH_POSTGRES = PATH=$$(ls -dv /usr/lib/postgresql/*/bin | tail -n 1):$$PATH
PYTHON = target/tools/python/bin/python
export PYTHONPYCACHEPREFIX := $(CURDIR)/target/pycache
# Options for `test`, `simulate` or `bench`.
ARGS =

.PHONY: demo build package image container check test test-image test-install test-kubernetes test-manual test-succession test-timed test-upgrade lint bench microbench soak simulate simulate-threads model-check adversaries workloads fuzz mutants

demo: build
	target/release/rbc demo

build:
	scripts/setup build
	cargo build --locked --release

package: build
	scripts/package target/release/rbc target/debian

# docs/reference/image.md lists the variables, such as APP and PACKAGES.
IMAGE = target/image
image: build
	scripts/setup image
	deploy/image/build "$$(scripts/package target/release/rbc target/debian)" $(IMAGE)

# The chart's image, as an OCI archive.
container: build
	scripts/setup container
	scripts/container-image target/release/rbc target/rbc-image.tar

# The quick loop, with no root and no VM.
check:
	scripts/setup build
	cargo fmt --all --check
	cargo test --locked --workspace --lib --bins --test store --test model --test scripts --test seeds

test:
	scripts/setup test
	$(WITH_POSTGRES) cargo test --locked --workspace --no-fail-fast $(ARGS)

# The end-to-end tests that demand a speed, for an idle machine.
test-timed:
	scripts/setup test
	RBC_TIMED=1 cargo test --locked --workspace --test e2e timed:: $(ARGS)

# Boots an image in QEMU.
test-image:
	$(MAKE) image APP=tests/image IMAGE=target/test-image/node
	$(MAKE) image ROLE=endorser IMAGE=target/test-image/endorser
	scripts/setup test
	RBC_IMAGE=$(CURDIR)/target/test-image RBC_REQUIRE_ALL=1 cargo test --locked --workspace --test e2e image:: $(ARGS)

# PostgreSQL through failovers and switchovers, under systemd in the VM. It prints the gaps in service.
ROUNDS = 10
test-succession: build
	scripts/setup test
	tests/vm/run-in-vm --count -- tests/vm/succession-test "$$(scripts/package target/release/rbc target/debian)" $(ROUNDS)

# Types the commands of the tutorial and the how-to pages on two VMs. PAGES names some of the latter.
test-manual:
	$(MAKE) test ARGS="--test e2e --no-run"
	scripts/setup manual
	unshare --net --mount --pid --fork --mount-proc --kill-child python3 tests/manual/run.py target/debug/rbc target/manual $(PAGES)

# Installs the last commit as a user would, and runs the demo away from the checkout.
# In a used build folder, cargo would take the working tree's binary, or an earlier commit's, for this one's.
test-install:
	scripts/setup build
	rm -rf target/install
	cargo install --locked --git file://$(CURDIR) --root target/install --target-dir target/install/build rbc
	cd / && $(CURDIR)/target/install/bin/rbc demo

# Upgrades volumes in service from the last release. RBC_RELEASED names its binary, if you have one.
RELEASE = ebafc41
RELEASE_BUILD = target/released/$(RELEASE)
RBC_RELEASED ?= $(RELEASE_BUILD)/build/debug/rbc
test-upgrade: $(RBC_RELEASED)
	scripts/setup build
	RBC_RELEASED=$(abspath $(RBC_RELEASED)) cargo test --locked --workspace --test e2e upgrades:: $(ARGS)

# The chart under real kubelets, in two VMs, and the CSI driver under csi-sanity. CASES is `upgrade`, `life` or both.
test-kubernetes: export PATH := $(PATH):$(TOOLS)/kubernetes/bin:$(TOOLS)/containers/usr/bin:$(TOOLS)/csi/bin
test-kubernetes: $(RELEASE_BUILD)/build/debug/rbc
	scripts/setup test kubernetes
	RBC_CSI_SANITY=csi-sanity RBC_REQUIRE_ALL=1 cargo test --locked --workspace --test e2e csi::
	tests/kubernetes/run target/debug/rbc $< $(RELEASE_BUILD)/source target/kubernetes $(CASES)

$(RELEASE_BUILD)/build/debug/rbc:
	scripts/setup build
	mkdir -p $(RELEASE_BUILD)/source
	git archive --output $(RELEASE_BUILD)/source.tar $(RELEASE)
	tar -xf $(RELEASE_BUILD)/source.tar -C $(RELEASE_BUILD)/source
	cargo build --locked --manifest-path $(RELEASE_BUILD)/source/Cargo.toml --target-dir $(RELEASE_BUILD)/build --bin rbc

lint:
	scripts/setup lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --all-features -p rbc-endorser -p rbc-lcm -p rbc-ledger -p rbc-nimble
	cargo deny --locked check --deny warnings licenses bans sources
	git grep -lE '^(#!.*|# shellcheck shell=)(ba)?sh$$' | xargs shellcheck
	$(PYTHON) -m ruff format --check benches tests/manual
	$(PYTHON) -m ruff check benches tests/manual
	$(PYTHON) tests/manual/pages.py
	$(PYTHON) -m mypy --strict --cache-dir target/mypy benches/suite

# `make bench ARGS=--help` lists the sections and options.
bench:
	scripts/setup bench
	cargo build --locked --release --bin rbc
	PYTHONPATH=benches $(PYTHON) -m suite $(ARGS)

microbench:
	scripts/setup build
	cargo bench --locked --bench core

# The long campaigns. docs/internals/testing.md describes them.
soak: simulate simulate-threads model-check adversaries workloads test-image test-kubernetes test-manual test-succession test-timed test-upgrade fuzz mutants

FIRST_SEED = 0
SEEDS = 100000
simulate:
	scripts/setup build
	cargo run --locked --profile soak -p rbc-sim -- $(FIRST_SEED) --count $(SEEDS) $(ARGS)

simulate-threads:
	scripts/setup build
	cargo run --locked --profile soak -p rbc-sim -- $(FIRST_SEED) --count 200 --threads

model-check:
	scripts/setup build
	RBC_SOAK=1 cargo test --locked --profile soak -p rbc-recovery --test model -- --nocapture

adversaries:
	scripts/setup build
	RBC_SOAK=1 cargo test --locked --workspace --test nimble --test lcm campaign -- --nocapture

workloads:
	scripts/setup test
	$(WITH_POSTGRES) RBC_SOAK=1 RBC_REQUIRE_ALL=1 cargo test --locked --workspace --test e2e $(ARGS)

FUZZ_SECONDS = 300
FUZZ_TARGETS = $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
fuzz:
	scripts/setup fuzz
	for target in $(FUZZ_TARGETS); do \
		CARGO_PROFILE_RELEASE_LTO=off cargo fuzz run --sanitizer none --debug-assertions --features libfuzzer $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=20 -verbosity=0 -print_final_stats=1 || exit; \
	done

MUTANTS =
mutants:
	scripts/setup build
	tests/mutants/run $(MUTANTS)
