//! Parses the file of named admin tokens. No error quotes a value, since it might be a token.

use hashbrown::HashMap;
use levee::account::{KeyHash, key_hash};
use levee::config::json::{self, Node};
use levee::config::{Faults, suggestion};

use super::operator::{Operator, Role};

#[derive(Clone, Default)]
pub struct TokenFile {
    holders: HashMap<KeyHash, Operator>,
}

/// The name of an environment variable that holds a secret, and the secret's hash. The file must
/// not list it, because removing the entry would not revoke it.
pub type Reserved = (&'static str, KeyHash);

impl TokenFile {
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn parse(bytes: &[u8], reserved: &[Reserved]) -> Result<TokenFile, Faults> {
        let (file, _notes) = json::read(bytes, TokenFile::MAX_BYTES, |root| {
            let [tokens] = fields(root, ["tokens"])?;
            let mut holders = HashMap::new();
            for entry in tokens.items().map(|entry| entry.called("this entry")) {
                if let Some((hash, operator)) = read_entry(entry, reserved)
                    && holders.insert(hash, operator).is_some()
                {
                    entry.reject("has the token of an earlier entry");
                }
            }
            Some(TokenFile { holders })
        })?;
        Ok(file)
    }

    /// The time that this takes can reveal something of a hash, but nothing of a token.
    pub fn holder(&self, token: &KeyHash) -> Option<&Operator> {
        self.holders.get(token)
    }

    /// Every token's hash with its holder, in no particular order.
    pub fn entries(&self) -> impl Iterator<Item = (&KeyHash, &Operator)> {
        self.holders.iter()
    }
}

fn read_entry(entry: Node, reserved: &[Reserved]) -> Option<(KeyHash, Operator)> {
    let [name, role, hash] = fields(entry, ["name", "role", "sha256"])?;
    let (name, role, hash) = (read_name(name), read_role(role), read_hash(hash, reserved));
    Some((hash?, Operator { name: name?, role: role? }))
}

fn read_name(node: Node) -> Option<String> {
    Operator::checked_name(node.text()?).map_or_else(|problem| node.fault(problem), Some)
}

fn read_role(node: Node) -> Option<Role> {
    node.text()?.parse().map_or_else(|problem| node.fault(problem), Some)
}

fn read_hash(node: Node, reserved: &[Reserved]) -> Option<KeyHash> {
    let Ok(hash) = <KeyHash as hex::FromHex>::from_hex(node.text()?.trim()) else {
        return node.fault("must be the token's SHA-256 hash, as 64 hex digits");
    };
    if hash == key_hash(b"") {
        return node.fault("is the hash of an empty token");
    }
    match reserved.iter().find(|(_, secret)| *secret == hash) {
        Some((variable, _)) => {
            node.fault(format_args!("is the hash of {variable}; make a token with `levee token`"))
        }
        None => Some(hash),
    }
}

/// Reads an object that has exactly these fields. [`Node::object`] would quote an unknown one.
fn fields<'a, const N: usize>(object: Node<'a>, names: [&'a str; N]) -> Option<[Node<'a>; N]> {
    let entries = object.entries()?;
    if let Some((unknown, _)) = entries.iter().find(|(field, _)| !names.contains(field)) {
        if *unknown == "token" && names.contains(&"sha256") {
            return object.fault("must have the token's hash in \"sha256\", not the token itself");
        }
        return object.fault(format_args!("has an unknown field; {}", suggestion(unknown, &names)));
    }
    let mut found = [object; N];
    for (node, name) in found.iter_mut().zip(names) {
        let Some((_, value)) = entries.iter().find(|(field, _)| *field == name) else {
            return object.fault(format_args!("needs the field \"{name}\""));
        };
        *node = value.called(name);
    }
    Some(found)
}
