//! Runs `levee`, and Envoy on what it exports.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use levee_host_test::{Request, Response};
pub use levee_test_support::insert_before;
use levee_test_support::{
    Envoy, Origin, Process, TOKEN, envoy_program, free_address, send, wait_until,
};
use rcgen::{CertificateParams, CertifiedIssuer, KeyPair, SanType};
use tempfile::TempDir;

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Whether this is the run in which each [`Site`] has the native module.
pub fn is_native() -> bool {
    std::env::var_os("LEVEE_TEST_NATIVE").is_some()
}

/// A scratch folder for commands to run in.
pub struct Folder(TempDir);

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Folder {
        let folder = Folder(TempDir::new().unwrap());
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_levee"));
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
            .env("ENVOY", envoy_program())
            .env_remove("LEVEE_TOKEN")
            .env_remove("LEVEE_ADMIN_TOKEN")
            .env_remove("LEVEE_WEBHOOK_SECRET")
            .env_remove("LEVEE_REDIS_PASSWORD");
        command
    }

    pub fn levee(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Ran {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into();
        Ran {
            status: output.status.code().unwrap(),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.status, 0, "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn failed(&self, status: i32, message: &str) {
        assert!(
            self.status == status && self.err.contains(message),
            "{}: {}{}",
            self.status,
            self.out,
            self.err
        );
    }
}

pub const KEYS: &str = r#"{"keys": [{"key": "k-free", "account": "ann", "tier": "free"}, {"key": "k-pro", "account": "acme", "tier": "pro"}]}"#;

/// `levee serve` on the files `levee.json` and `keys.json` of its folder.
pub struct Limiter {
    pub process: Process,
    pub address: SocketAddr,
    pub folder: Folder,
    arguments: String,
}

impl Limiter {
    pub fn start(policy: &str) -> Limiter {
        Limiter::start_in(
            Folder::with(&[("levee.json", policy), ("keys.json", KEYS)]),
            "--keys keys.json",
        )
    }

    pub fn start_in(folder: Folder, options: &str) -> Limiter {
        Limiter::start_with(folder, options, &[])
    }

    /// `environment` holds for the first start only.
    pub fn start_with(folder: Folder, options: &str, environment: &[(&str, &str)]) -> Limiter {
        let address = free_address();
        let arguments = format!("serve --config levee.json --listen {address} {options}");
        Limiter {
            process: Limiter::spawn(&folder, &arguments, environment),
            address,
            folder,
            arguments,
        }
    }

    /// Call this once the process has been stopped.
    pub fn start_again(&mut self) {
        self.start_again_with(&[]);
    }

    pub fn start_again_with(&mut self, environment: &[(&str, &str)]) {
        self.process = Limiter::spawn(&self.folder, &self.arguments, environment);
    }

    /// Starts an Envoy that calls this limiter.
    pub fn site(&self, policy: &str, workers: usize) -> Site {
        Site::exported_with(&format!("--limiter {}", self.address), policy, workers, |yaml, _| yaml)
    }

    fn spawn(folder: &Folder, arguments: &str, environment: &[(&str, &str)]) -> Process {
        let mut process = Process::start(
            folder
                .command(arguments)
                .envs(environment.iter().copied())
                .env("LEVEE_TOKEN", TOKEN)
                .env("LEVEE_KEYS_TOKEN", "for-the-directory"),
        );
        process.wait_for("listening on", 1);
        process
    }
}

/// A certificate authority for one test.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Authority {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        Authority(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate and its key, in PEM.
    pub fn issue(&self, name: SanType) -> (String, String) {
        let (mut parameters, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        parameters.subject_alt_names = vec![name];
        (parameters.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }
}

/// The first line of Levee's entry in `http_filters`.
pub const LEVEE_FILTER: &str = "# Filters for CORS";

const ACCESS_LOG: &str = r#"access_log:
  - name: file
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
      path: access.log
      log_format:
        text_format_source:
          inline_string: "%REQ(x-test-id)% %FILTER_STATE(wasm.levee.policy:PLAIN)% %FILTER_STATE(wasm.levee.client:PLAIN)% %FILTER_STATE(wasm.levee.shadow:PLAIN)%\n""#;

/// Envoy on the config from `levee export envoy`, before an origin.
pub struct Site {
    pub envoy: Envoy,
    pub address: SocketAddr,
    pub origin: Origin,
    pub folder: Folder,
}

impl Site {
    /// `edit` may change the config, and add or replace files beside it.
    pub fn start(
        policy: &str,
        workers: usize,
        edit: impl FnOnce(String, &Folder) -> String,
    ) -> Site {
        Site::exported_with("", policy, workers, edit)
    }

    pub fn exported_with(
        options: &str,
        policy: &str,
        workers: usize,
        edit: impl FnOnce(String, &Folder) -> String,
    ) -> Site {
        let (folder, origin) = (Folder::with(&[("levee.json", policy)]), Origin::start());
        let (address, admin) = (free_address(), free_address());
        folder.levee("export module --output levee.wasm").succeeded();
        let mut options = format!("{options} --listen {address} --envoy-admin {admin}");
        if is_native() && !options.contains("--rls") {
            options += " --native";
        }
        if options.contains("--native") {
            folder.levee("export native --output liblevee.so").succeeded();
        }
        if !options.contains("--upstream ") {
            options += &format!(" --upstream {}", origin.address);
        }
        let yaml = folder.levee(&format!("export envoy --config levee.json {options}")).succeeded();
        folder
            .write("envoy.yaml", edit(insert_before(&yaml, "http_filters:", ACCESS_LOG), &folder));
        let envoy = Envoy::start(&folder.path(""), Path::new("envoy.yaml"), admin, workers);
        Site { envoy, address, origin, folder }
    }

    pub fn send(&self, request: &Request) -> Response {
        send(self.address, request)
    }

    /// Also fills in what the access log shows.
    pub fn send_logged(&self, id: usize, request: &Request) -> Response {
        let response = self.send(&request.clone().header("x-test-id", id.to_string()));
        let mut fields: Vec<Option<String>> = Vec::new();
        wait_until("the request is logged", || {
            let log = fs::read_to_string(self.folder.path("access.log")).unwrap_or_default();
            let line = log
                .split_inclusive('\n')
                .find_map(|line| line.strip_prefix(&format!("{id} "))?.strip_suffix('\n'));
            fields.extend(
                line.iter()
                    .flat_map(|line| line.split(' '))
                    .map(|field| (field != "-").then(|| field.into())),
            );
            line.is_some()
        });
        let shadow =
            fields[2].iter().flat_map(|names| names.split(',')).map(String::from).collect();
        Response { policy: fields[0].take(), client: fields[1].take(), shadow, ..response }
    }

    #[track_caller]
    pub fn wait_for_counter(&self, name: &str, value: u64) {
        wait_until(&format!("{name} is {value}"), || {
            self.envoy.stat(&format!("wasmcustom.{name}")) == Some(value)
        });
    }
}
