//! Builds `levee.wasm` and `liblevee.so`, so that the harness and the `levee` binary always hold the current modules.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const WASM: &str = "wasm32-unknown-unknown";

/// How one module is built.
struct Module {
    package: &'static str,
    source: PathBuf,
    profile: &'static str,
    target: String,
    cargo: PathBuf,
    rustc: PathBuf,
    /// For the module's own crate.
    flags: &'static [&'static str],
}

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("Cargo should set {name}")).into()
}

fn main() {
    println!("cargo::rerun-if-env-changed=LEVEE_WASM_TOOLCHAIN");
    // Clippy runs nothing, so it is spared minutes of compiling. Any file will do for `include_bytes`.
    if cfg!(clippy) {
        let stand_in = variable("CARGO_MANIFEST_PATH");
        return ["LEVEE_MODULE", "LEVEE_NATIVE_MODULE"]
            .iter()
            .for_each(|result| println!("cargo::rustc-env={result}={}", stand_in.display()));
    }
    let wasm = Module::wasm();
    if !printed_path(&wasm.rustc, "target-libdir").is_dir() {
        return println!(
            "cargo::error=Levee needs Rust's wasm32 target. Run `rustup target add {WASM}`, and try again"
        );
    }
    std::thread::scope(|threads| {
        if env::var_os("CARGO_FEATURE_NATIVE").is_some() {
            let file = format!("liblevee_native{}", env::consts::DLL_SUFFIX);
            threads.spawn(move || Module::native().build(&file, "LEVEE_NATIVE_MODULE"));
        }
        wasm.build("levee_filter.wasm", "LEVEE_MODULE");
    });
}

impl Module {
    fn wasm() -> Module {
        // `make` puts a toolchain in the checkout when the user's own cannot build for wasm32.
        let toolchain = env::var_os("LEVEE_WASM_TOOLCHAIN")
            .map_or(variable("DEP_LEVEE_SOURCE").join(".tools/rust/bin"), PathBuf::from);
        let (cargo, rustc) = match toolchain.exists() {
            true => (toolchain.join("cargo"), toolchain.join("rustc")),
            false => (variable("CARGO"), variable("RUSTC")),
        };
        let source = variable("DEP_LEVEE_FILTER_SOURCE");
        let target = WASM.into();
        Module {
            package: "levee-filter",
            source,
            profile: "wasm",
            target,
            cargo,
            rustc,
            flags: &[],
        }
    }

    fn native() -> Module {
        let target = variable("TARGET").display().to_string();
        // The counters and the timer's thread must outlive a config that does not say `do_not_close`.
        let stays_loaded: &[&str] = &["-Clink-arg=-Wl,-z,nodelete"];
        Module {
            package: "levee-native",
            source: variable("DEP_LEVEE_NATIVE_SOURCE"),
            profile: "native",
            flags: if target.contains("linux") { stays_loaded } else { &[] },
            target,
            cargo: variable("CARGO"),
            rustc: variable("RUSTC"),
        }
    }

    /// Leaves the path of `file` in the variable `result`, for `include_bytes`.
    fn build(&self, file: &str, result: &str) {
        let Module { package, source, profile, target, .. } = self;
        let (core, out) = (variable("DEP_LEVEE_SOURCE"), variable("OUT_DIR").join(profile));
        let profiles = variable("CARGO_MANIFEST_DIR").join("module.toml");
        let [code, manifest, lock] =
            ["src", "Cargo.toml", "Cargo.lock"].map(|name| core.join(name));
        for input in [&code, &manifest, &lock, source, &profiles] {
            println!("cargo::rerun-if-changed={}", input.display());
        }
        let is_checkout = source.starts_with(&core);
        let status = Command::new(&self.cargo)
            .args(["rustc", "--lib", "--crate-type=cdylib", "--package", package])
            .args(["--profile", profile, "--target", target])
            .args(is_checkout.then_some("--locked"))
            .args([Path::new("--config"), &profiles, Path::new("--target-dir"), &out])
            .arg("--")
            .args(self.flags)
            .current_dir(if is_checkout { core } else { join_archives(&core, source, &out) })
            .env("CARGO_ENCODED_RUSTFLAGS", flags(&self.rustc).join("\x1f"))
            .env("RUSTC", &self.rustc)
            .status();
        assert!(status.is_ok_and(|status| status.success()), "building {package} failed");
        println!(
            "cargo::rustc-env={result}={}",
            out.join(target).join(profile).join(file).display()
        );
    }
}

/// Keeps the paths of the machine that builds the module out of it.
fn flags(rustc: &Path) -> Vec<String> {
    let cargo_home = env::var_os("CARGO_HOME")
        .map_or(env::home_dir().unwrap_or_default().join(".cargo"), PathBuf::from);
    let registries = fs::read_dir(cargo_home.join("registry/src"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let local = registries.chain([printed_path(rustc, "sysroot")]);
    local.map(|path| format!("--remap-path-prefix={}=", path.display())).collect()
}

fn printed_path(rustc: &Path, what: &str) -> PathBuf {
    let printed = Command::new(rustc).args(["--print", what, "--target", WASM]).output();
    printed
        .map(|printed| String::from_utf8_lossy(&printed.stdout).trim().into())
        .unwrap_or_default()
}

/// Makes one workspace of two unpacked archives, which Cargo may not write to.
fn join_archives(core: &Path, filter: &Path, out: &Path) -> PathBuf {
    let workspace = out.join("workspace");
    let _ = fs::remove_dir_all(&workspace);
    fs::create_dir_all(out).expect("the build's folder should be writable");
    for (from, to) in [(filter, workspace.clone()), (core, workspace.join("core"))] {
        let copied = Command::new("cp").arg("-R").args([from, &to]).status();
        assert!(copied.is_ok_and(|status| status.success()), "cannot copy {}", from.display());
    }
    let manifest = workspace.join("Cargo.toml");
    let joined = fs::read_to_string(&manifest)
        .map(|text| text + "\n[workspace]\n[patch.crates-io]\nlevee = { path = \"core\" }\n");
    joined.and_then(|text| fs::write(&manifest, text)).expect("the manifest should be writable");
    workspace
}
