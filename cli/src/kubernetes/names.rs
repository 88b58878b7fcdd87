//! Validates names, labels and images by the rules of Kubernetes and the control planes.
//!
//! A name or a label that passes here needs no escaping, in YAML or in a shell.

const MAX_NAME_BYTES: usize = 253;
/// The longest namespace, label value, or label key after its prefix.
const MAX_PART_BYTES: usize = 63;

/// The URL that the module is fetched from. It always has a scheme.
#[derive(Clone)]
pub struct Image(String);

impl Image {
    pub fn url(&self) -> &str {
        &self.0
    }

    /// The image's name, if it is in a registry.
    pub fn reference(&self) -> Option<&str> {
        self.0.strip_prefix("oci://")
    }
}

/// Parses an image or a URL. It adds `oci://` if there is no scheme, because Istio would read the host
/// in `registry:5000/levee` as a scheme.
pub fn image(text: &str) -> Result<Image, &'static str> {
    let (scheme, place) = text.split_once("://").unwrap_or(("oci", text));
    let is_plain = !place.is_empty() && place.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_plain || !["oci", "http", "https", "file"].contains(&scheme) {
        return Err(
            "expected an image such as registry.example.com/levee-module:0.2.0, or a URL with oci, http, https or file",
        );
    }
    Ok(Image(format!("{scheme}://{place}")))
}

pub fn name(text: &str) -> Result<String, &'static str> {
    if text.len() > MAX_NAME_BYTES || !text.split('.').all(is_dns_label) {
        return Err(
            "expected a Kubernetes name: up to 253 lower-case letters and digits, with \"-\" or \".\" between them",
        );
    }
    Ok(text.into())
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    if text.len() > MAX_PART_BYTES || !is_dns_label(text) {
        return Err(
            "expected a Kubernetes namespace: up to 63 lower-case letters and digits, with \"-\" between them",
        );
    }
    Ok(text.into())
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    const EXPECTED: &str = "expected a Kubernetes label, as KEY=VALUE or PREFIX/KEY=VALUE";
    let is_part = |part: &str| part.len() <= MAX_PART_BYTES && is_word(part, b"-._");
    let (key, value) = text.split_once('=').ok_or(EXPECTED)?;
    let is_key = match key.split_once('/') {
        Some((prefix, rest)) => name(prefix).is_ok() && is_part(rest),
        None => is_part(key),
    };
    if !is_key || !is_part(value) {
        return Err(EXPECTED);
    }
    Ok((key.into(), value.into()))
}

fn is_dns_label(text: &str) -> bool {
    is_word(text, b"-") && !text.contains(char::is_uppercase)
}

/// Whether `text` is letters and digits, with only these marks between them.
fn is_word(text: &str, marks: &[u8]) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
        && text.starts_with(char::is_alphanumeric)
        && text.ends_with(char::is_alphanumeric)
}
