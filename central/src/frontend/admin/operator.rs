//! Who is calling the admin port, and what they may do.

use serde::{Deserialize, Serialize};

/// The holder of an admin token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Operator {
    pub name: String,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Can see everything, and change nothing.
    Viewer,
    Operator,
}

impl Operator {
    /// The name that stands for whoever has `LEVEE_ADMIN_TOKEN`.
    pub const SHARED_NAME: &str = "admin";

    pub fn with_shared_token() -> Operator {
        Operator { name: Operator::SHARED_NAME.into(), role: Role::Operator }
    }
}
