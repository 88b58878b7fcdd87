//! Who is calling the admin port, and what they may do.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

const MAX_NAME_CHARACTERS: usize = 64;

/// The holder of an admin token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Operator {
    pub name: String,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Can see everything, and change nothing.
    Viewer,
    Operator,
}

impl Operator {
    /// Whoever has `LEVEE_ADMIN_TOKEN`.
    pub fn with_shared_token() -> Operator {
        Operator { name: "admin".into(), role: Role::Operator }
    }

    /// Accepts a name that has no invisible character, and none that could break a line of a log.
    pub fn checked_name(text: &str) -> Result<String, String> {
        let name = text.trim();
        let is_allowed = |c: char| c.is_alphanumeric() || " .-_@+'/:".contains(c);
        if (1..=MAX_NAME_CHARACTERS).contains(&name.chars().count()) && name.chars().all(is_allowed)
        {
            Ok(name.into())
        } else {
            Err(format!("must be 1 to {MAX_NAME_CHARACTERS} letters, digits, spaces or .-_@+'/:"))
        }
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Role, &'static str> {
        match text.trim().to_ascii_lowercase().as_str() {
            "viewer" => Ok(Role::Viewer),
            "operator" => Ok(Role::Operator),
            _ => Err("must be \"viewer\" or \"operator\""),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Role::Viewer => "viewer",
            Role::Operator => "operator",
        })
    }
}
