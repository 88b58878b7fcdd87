//! The time zone database. It is built into the program, so that all replicas agree on it whatever their hosts have.

use std::sync::LazyLock;

use jiff::tz::{TimeZone, TimeZoneDatabase};
use levee::Config;
use levee::config::{Faults, suggestion};

static DATABASE: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);

/// Parses a policy file, and also checks the names of its time zones.
pub fn parse_policy_file(file: &[u8]) -> Result<Config, Faults> {
    Config::parse_with(file, "", problem)
}

/// Only a proxy's own file can name an unknown zone, and counting in UTC is better than not at all.
pub(crate) fn of(name: Option<&str>) -> TimeZone {
    name.and_then(find).unwrap_or(TimeZone::UTC)
}

fn find(name: &str) -> Option<TimeZone> {
    DATABASE.get(name).ok().filter(|zone| !zone.is_unknown())
}

fn problem(name: &str) -> Option<String> {
    if find(name).is_some() {
        return None;
    }
    let names: Vec<String> = DATABASE.available().map(|name| name.to_string()).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    // People often write just the city, or put it on the wrong continent.
    let city =
        |name: &str| name.rsplit('/').next().unwrap_or(name).replace(' ', "_").to_lowercase();
    let hint = match names.iter().find(|known| city(known) == city(name)) {
        Some(known) => format!("did you mean \"{known}\"?"),
        None => suggestion(name, &names),
    };
    Some(format!("is not the IANA name of a time zone, such as \"Europe/Paris\"; {hint}"))
}
