//! Parses the file's `max_body`, and checks the policies that hold whole bodies.

use super::json::{Node, Object};
use crate::Policy;

pub const DEFAULT_MAX_BODY: usize = 1_000_000;
/// A worker holds 64 MiB of bodies in all.
const LARGEST_MAX_BODY: usize = 16 << 20;

/// Rejects a policy that would hold the body of every request, and so refuse any large upload.
pub fn require_route(fields: &Object, policy: &Policy) {
    if policy.needs_whole_body() && policy.routes.is_empty() {
        fields.node.reject(
            "needs a \"route\", because it reads the whole body and would refuse larger uploads on \
             every path",
        );
    }
}

pub fn max_body(node: Node) -> Option<usize> {
    let bytes = match node.as_text() {
        Some(_) => node.parsed(size)?,
        None => node.number()?,
    };
    if !(1.0..=LARGEST_MAX_BODY as f64).contains(&bytes) {
        return node.fault("must be from 1 byte to 16MiB");
    }
    Some(bytes as usize)
}

fn size(text: &str) -> Result<f64, &'static str> {
    const ADVICE: &str = "is not a size such as \"64KB\" or \"1MB\"";
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|last: char| last.is_ascii_alphabetic());
    let unit: u32 = match text.strip_prefix(number) {
        Some("" | "b") => 1,
        Some("kb" | "k") => 1_000,
        Some("mb" | "m") => 1_000_000,
        Some("kib") => 1 << 10,
        Some("mib") => 1 << 20,
        _ => return Err(ADVICE),
    };
    number.trim().parse().map(|number: f64| number * f64::from(unit)).map_err(|_| ADVICE)
}
