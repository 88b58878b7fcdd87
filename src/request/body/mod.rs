//! Readers for what a body holds: fields, the size of a batch, and the cost of a GraphQL request.
//!
//! Levee does not know which framework the origin runs. So a reader finds a field wherever Rails,
//! Express, PHP, Django, Spring, ASP.NET or Go would, and refuses a request on which they could
//! disagree.

mod content;
mod fields;
mod form;
pub mod frames;
mod graphql;
mod items;
mod json;
pub mod llm;
mod media_type;
mod multipart;
mod name;
mod search;
mod text;
mod unreadable;

pub use content::Content;
pub use fields::read_fields;
pub use graphql::{ExplainedField, ExplainedQuery, GraphQlCost, GraphQlRefusal};
pub use items::count_items;
pub use name::FieldName;
pub use unreadable::Unreadable;
