//! Routes and methods, and the ways in which an origin may read those of a request.

mod method;
pub(crate) mod path;
mod pattern;
mod script;
mod spellings;
mod tree;
mod values;

pub(crate) use method::Methods;
pub use method::OVERRIDE_HEADERS;
pub use path::clean as clean_path;
pub use pattern::Pattern;
pub(crate) use pattern::{Segment, Shape, Tail};
pub use script::Call as ScriptCall;
pub(crate) use spellings::{Patterns, Role, RouteMatch, Spellings};
pub(crate) use tree::Tree;
pub use values::PathReader;
pub use values::condition_path;
pub(crate) use values::every_path;

/// How closely a request fits a policy, from the closest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Direct,
    /// Only as HEAD is a GET, by a reading of its path info, or by a forwarded host.
    Implied,
    /// Only by a method that it names in a header or its query.
    Overridden,
}
