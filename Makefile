# Each target installs what it lacks in .tools. ENVOY names an Envoy binary to use instead.
.PHONY: build dist demo check test test-installs test-oldest-envoy lint lint-peers bench simulate fuzz soak example

# Evaluated where it is used, so that a target installs only what it needs.
WASM_TOOLCHAIN = $$(scripts/install-wasm32)
WITH_NODE = PATH="node_modules/.bin:$$(dirname "$$(scripts/install-node)"):$$PATH"
WASM_CRATES = --package levee-filter --package levee-empty-filter

# Native commands share what they compile only if they share a profile and features. So each takes the
# whole workspace, and narrows its work with --bin or --test rather than with --package.
NATIVE = --release --locked --workspace
# The integration tests that start no server.
QUICK_TESTS = $(basename $(notdir $(wildcard tests/*.rs central/tests/*.rs))) worker module simulation
# Tests with real servers spend most of their time waiting for timers.
MORE_THREADS = RUST_TEST_THREADS=$$(($$(nproc) + 1))
# The tests in real Envoy that run a second time, on the native module.
ON_BOTH_MODULES = abuse:: adaptation:: agreement:: bodies:: bursts:: certificates:: company:: fleet:: grpc:: \
	live_rules:: llm:: overload::envoy_ regions:: rls:: websockets::

build:
	@scripts/install-wasm32 >/dev/null
	cargo build $(NATIVE) --bin levee
	@mkdir -p dist
	install target/release/levee dist/levee
	dist/levee export module --output dist/levee.wasm
	dist/levee export native --output dist/liblevee.so

dist: build
	scripts/dist

# With LIVE=1 it stays up under traffic, to show the dashboard.
demo: build
	@scripts/install-envoy >/dev/null
	cargo build $(NATIVE) --bin demo
	@target/release/demo dist/levee $(if $(LIVE),--live)

# The feature adds the Rust macro that the fuzzer's entry point uses, and not libFuzzer itself.
lint:
	@scripts/install-wasm32 >/dev/null
	cargo fmt --all --check
	cargo clippy $(NATIVE) --all-targets --features levee-fuzz/libfuzzer-sys -- --deny warnings
	PATH="$(WASM_TOOLCHAIN):$$PATH" cargo-clippy clippy --locked --target wasm32-unknown-unknown \
		--target-dir target/lint-wasm32 $(WASM_CRATES) -- --deny warnings
	"$$(scripts/install-shellcheck)" .ci/run scripts/*
	scripts/luacheck --quiet --std lua51 --read-globals redis KEYS ARGV -- central/src/backend/redis/swap.lua
	"$$(scripts/install-python-tools)/bin/ruff" check --no-cache cli/tests/sdks
	$(WITH_NODE) biome ci --error-on-warnings
	$(WITH_NODE) tsc --project central/src/frontend/admin
	$(WITH_NODE) tsc --noEmit --project filters/workers

# The benchmark that calls other rate limiters cannot be linted without compiling them.
lint-peers:
	cargo clippy --release --locked --package levee-core-bench --all-targets --features peers -- --deny warnings

check: lint
	SEEDS=0..20 cargo test $(NATIVE) --lib $(addprefix --test ,$(QUICK_TESTS))

test: lint dist
	@scripts/install-envoy >/dev/null
	@scripts/install-chromium >/dev/null
	@scripts/install-valkey >/dev/null
	@scripts/install-faketime >/dev/null
	@scripts/install-prometheus >/dev/null
	@scripts/install-nginx >/dev/null
	$(MORE_THREADS) cargo test $(NATIVE)
	$(MORE_THREADS) LEVEE_TEST_NATIVE=1 cargo test $(NATIVE) --test levee -- $(ON_BOTH_MODULES) --skip ::in_wasm_
	$(WITH_NODE) npm test --prefix filters/workers
	scripts/try-installs archive oci

# These build everything again from the last commit, which takes too long for `make test`.
test-installs: dist
	scripts/try-installs git crates harness

test-oldest-envoy:
	ENVOY=$$(scripts/install-envoy oldest) cargo test $(NATIVE) --test levee -- --skip native::

bench: build
	@scripts/install-envoy >/dev/null
	PATH="$(WASM_TOOLCHAIN):$$PATH" cargo build --locked --package levee-empty-filter \
		--target wasm32-unknown-unknown --config host-test/module.toml --profile wasm --target-dir target/empty-filter
	cargo build $(NATIVE) --bin levee-bench
	target/release/levee-bench $(BENCH)
ifndef BENCH
	$(WITH_NODE) npm run bench --prefix filters/workers
	$(MAKE) lint-peers
	cargo bench --locked --package levee-core-bench --features peers
endif

SEEDS ?= 0..10000
simulate:
	@scripts/install-wasm32 >/dev/null
	SEEDS=$(SEEDS) cargo test $(NATIVE) --test simulation

fuzz:
	scripts/fuzz 300

soak: build
	cargo build $(NATIVE) --bin levee-bench
	target/release/levee-bench --soak wasm
	target/release/levee-bench --soak native

# Envoy cannot include a file, so the example config holds a copy of the example policy file.
example: build
	dist/levee export envoy --config envoy-example/levee.json --module dist/levee.wasm \
		--output envoy-example/envoy.yaml
