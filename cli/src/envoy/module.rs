//! The two builds of Levee's filter that Envoy can load.

use std::path::{Path, PathBuf};

use levee::Config;
use levee::request::key::Part;
use levee_native::{CALLS_FILTER, CERTIFICATE_STATE, CLAIMS_STATE};
use serde::{Deserialize, Serialize};

use super::config::{fill, string};

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Build {
    #[default]
    Wasm,
    Native,
}

impl Build {
    pub fn file_name(self) -> &'static str {
        match self {
            Build::Wasm => "levee.wasm",
            Build::Native => "liblevee.so",
        }
    }

    pub fn bytes(self) -> &'static [u8] {
        match self {
            Build::Wasm => levee_host_test::MODULE,
            Build::Native => levee_host_test::NATIVE_MODULE,
        }
    }
}

/// A build, and where Envoy will find it.
pub struct Module {
    pub build: Build,
    pub path: PathBuf,
}

impl Module {
    /// Returns the config of the native module as the filter of this type.
    pub(super) fn native_filter(&self, type_url: &str, policy: Option<&str>) -> String {
        let file = policy.map_or(String::new(), |policy| fill(NATIVE_FILE, &[("$POLICY", policy)]));
        fill(
            include_str!("native.yaml"),
            &[("$TYPE", type_url), ("$MODULE", &self.library()), ("$FILE", &file)],
        )
    }

    /// Returns the listener's field for the native module's listener filter. The wasm module has none.
    pub fn listener_filters(&self) -> Option<String> {
        let filter = self.native_filter(LISTENER_TYPE, None);
        (self.build == Build::Native).then(|| fill(LISTENER_FILTERS, &[("$FILTER", &filter)]))
    }

    /// Returns the filter that has to go before the native module if a file has claims or certificates.
    pub fn facts_filter(&self) -> Option<String> {
        let keys = [("$CLAIMS", CLAIMS_STATE), ("$CERTIFICATE", CERTIFICATE_STATE)];
        (self.build == Build::Native).then(|| fill(include_str!("facts.yaml"), &keys))
    }

    /// Returns the filter that keeps the native module's calls open through a reload.
    pub fn calls_filter(&self) -> Option<String> {
        let values = [("$NAME", CALLS_FILTER), ("$MODULE", &self.library())];
        (self.build == Build::Native).then(|| fill(include_str!("calls.yaml"), &values))
    }

    /// The system would look for a bare name among its own libraries.
    fn library(&self) -> String {
        string(Path::new(".").join(&self.path))
    }
}

/// Whether the native module needs [`Module::facts_filter`] under this file.
pub fn needs_facts(config: &Config) -> bool {
    let mut parts = config.policies.iter().flat_map(|policy| policy.parts());
    config.plans.identity.is_some()
        || [&config.exempt, &config.deny].iter().any(|list| !list.spiffe_ids.is_empty())
        || parts.any(|part| matches!(part, Part::Claim(_) | Part::ClientCert))
}

const NATIVE_FILE: &str = "\
filter_config:
  \"@type\": type.googleapis.com/google.protobuf.StringValue
  # The policy file. Envoy cannot include one, so this is a copy.
  value: |
    $POLICY";

const LISTENER_TYPE: &str = "type.googleapis.com/envoy.extensions.filters.listener.dynamic_modules.v3.DynamicModuleListenerFilter";

const LISTENER_FILTERS: &str = "\
listener_filters:
  # Closes blocked peers before Envoy builds a connection. A PROXY protocol filter goes before it.
  - name: levee-listener
    $FILTER";
