//! Parses the keys file's `accounts`, which has each account's terms.

use std::fmt;
use std::sync::Arc;

use levee::config::suggestion;
use levee::terms::{MAX_OWN_LIMITS, OwnLimit, Terms};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

const FIELDS: [&str; 2] = ["billing_day", "limits"];

/// An object's members in their order. A map would hide a name that is there twice.
#[derive(Default)]
pub struct Members<'a>(pub Vec<(String, &'a RawValue)>);

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Members<'a>, D::Error> {
        struct Object;

        impl<'de> Visitor<'de> for Object {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<'de>, A::Error> {
                let members = std::iter::from_fn(|| map.next_entry().transpose());
                members.collect::<Result<_, _>>().map(Members)
            }
        }

        input.deserialize_map(Object)
    }
}

impl Members<'_> {
    fn has_repeated_name(&self) -> bool {
        let mut names: Vec<&str> = self.0.iter().map(|(name, _)| name.trim()).collect();
        names.sort_unstable();
        names.windows(2).any(|pair| pair[0] == pair[1])
    }
}

/// The error is the end of a sentence about the entry. Whether a limit suits its policy is checked later.
pub fn read_entry(raw: &RawValue) -> Result<Option<Arc<Terms>>, String> {
    let members: Members = serde_json::from_str(raw.get()).map_err(
        |_| r#"must be an object such as {"billing_day": 20, "limits": {"quota": 5000}}"#,
    )?;
    if let Some((unknown, _)) = members.0.iter().find(|(name, _)| !FIELDS.contains(&name.as_str()))
    {
        return Err(format!("has an unknown field; {}", suggestion(unknown, &FIELDS)));
    }
    let [billing_day, limits] = FIELDS.map(|field| {
        members.0.iter().find(|(name, _)| name == field).map_or("null", |(_, raw)| raw.get())
    });
    if members.has_repeated_name()
        || serde_json::from_str::<Members>(limits).is_ok_and(|limits| limits.has_repeated_name())
    {
        return Err("has a field or a limit twice".into());
    }
    let value =
        |text| serde_json::from_str::<Value>(text).map_err(|_| "has a number that is too large");
    let Some(terms) = super::terms::read(&value(billing_day)?, &value(limits)?) else {
        return Ok(None);
    };
    if terms.given_billing_day() == Some(0) {
        Err("needs a whole number from 1 to 31 in \"billing_day\"".into())
    } else if terms.limits().len() > MAX_OWN_LIMITS {
        Err(format!("can have at most {MAX_OWN_LIMITS} limits"))
    } else if terms.limits().iter().any(|(_, limit)| *limit == OwnLimit::UNREADABLE) {
        Err("needs an object in \"limits\", with a number from 0 or \"unlimited\" for each policy"
            .into())
    } else {
        Ok(Some(terms))
    }
}
