//! `levee token`: makes an admin token, and its entry for the file of `--admin-tokens`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use levee::account::key_hash;
use levee_central::server::{Operator, Role};
use serde_json::json;

use crate::limiter::random_token;

#[derive(clap::Args)]
pub struct Arguments {
    /// Whose token it is, as the audit log will show
    #[arg(value_parser = Operator::checked_name)]
    name: String,
    /// A viewer can see everything, and an operator can also make changes
    #[arg(long, value_name = "viewer|operator")]
    role: Role,
    /// Print one JSON object, with `token` and `entry`
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { name, role, .. } = arguments;
    let token = random_token()?;
    let hash = hex::encode(key_hash(token.as_bytes()));
    let entry = json!({ "name": name, "role": role, "sha256": hash });
    let text = if arguments.json {
        json!({ "token": token, "entry": entry }).to_string()
    } else {
        format!(
            "Give this token to {name}. It cannot be shown again:\n\n  {token}\n\n\
             Add its entry to the list in the limiter's --admin-tokens file, or start that file with:\n\n  \
             {{\"tokens\": [\n    {entry}\n  ]}}"
        )
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}
