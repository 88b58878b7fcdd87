//! Puts a request to a policy file: which policies apply, and which counter each of them uses.

mod body_fields;
mod caller;
mod conditions;
mod hits;
mod matcher;
mod triggers;
mod values;

pub(crate) use body_fields::BodyFields;
pub use caller::{Caller, KeyReading, Repeated};
pub use hits::claimed_terms;
pub use hits::item_for_request;
pub(crate) use hits::{
    add_hits, credential, find_matches, for_each_subject, needed_credential, policies_of,
};
pub use matcher::{Match, Matcher};
