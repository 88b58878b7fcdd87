//! Builds `levee.wasm`, so that the harness and the `levee` binary always hold the current module.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "wasm32-unknown-unknown";

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).expect("Cargo sets this variable"));
    let root = variable("CARGO_MANIFEST_DIR").join("..");
    for input in ["src", "filters/proxy-wasm", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }

    // `make` puts a toolchain here when the user's own cannot build for wasm32.
    let own = root.join(".tools/rust/bin");
    let (cargo, rustc) = match own.exists() {
        true => (own.join("cargo"), own.join("rustc")),
        false => (variable("CARGO"), variable("RUSTC")),
    };
    assert!(
        has_target(&rustc),
        "Levee needs Rust's wasm32 target: run `rustup target add {TARGET}`, or `make build`"
    );

    let out = variable("OUT_DIR");
    let status = Command::new(cargo)
        .args(["build", "--locked", "--package=levee-filter", "--profile=wasm", "--target", TARGET])
        .arg("--target-dir")
        .arg(&out)
        .current_dir(&root)
        .env("RUSTC", rustc)
        // Flags for the native build, and clippy's wrapper, do not suit this one.
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        // The unrolled SHA-256 is 8 KB larger, and no faster with cold caches. The linker's padding is 27 KB.
        .env("RUSTFLAGS", r#"--cfg sha2_backend_soft="compact" -Clink-arg=--compress-relocations"#)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(status.is_ok_and(|status| status.success()), "building levee.wasm failed");
    let module = out.join(TARGET).join("wasm/levee_filter.wasm");
    println!("cargo::rustc-env=LEVEE_MODULE={}", module.display());
}

fn has_target(rustc: &Path) -> bool {
    let printed =
        Command::new(rustc).args(["--print", "target-libdir", "--target", TARGET]).output();
    printed.is_ok_and(|printed| Path::new(String::from_utf8_lossy(&printed.stdout).trim()).is_dir())
}
