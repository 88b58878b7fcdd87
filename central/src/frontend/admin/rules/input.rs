//! Reads what an operator typed: targets, conditions, lengths of time and limits.
//!
//! No error quotes what was meant as an account's name, because that may be a key typed by mistake.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::net::IpAddr;

use hashbrown::HashMap;
use levee::account::{AccountId, key_hash};
use levee::config::{self, quoted, suggestion};
use levee::request::address::{self, Prefixes};
use levee::request::body::llm::millionths;
use levee::request::key::{account_label, address_label};
use levee::wire::live::{Effect, NewLimit, Rate, Target};
use levee::{Denomination, Millis};

use super::Refusal;
use crate::directory::{Directory, Found};
use crate::frontend::admin::lookups::HASHED;
use crate::frontend::service::Service;
use crate::live::RuleBook;
use crate::summary::TrafficSummary;

/// What should last longer belongs in the policy file.
const LONGEST: Millis = Millis::DAY.times(90);
const MAX_NAME_BYTES: usize = 256;
const MAX_CONDITIONS: usize = 16;

/// A target that has been read.
pub struct Named {
    pub target: Target,
    /// Its usual spelling.
    pub text: String,
    /// What the operator should know about how it was read.
    pub note: Option<String>,
}

impl Named {
    /// What a rule has to keep of the text.
    pub fn label(&self) -> Option<String> {
        (!matches!(self.target, Target::Network(_))).then(|| self.text.clone())
    }
}

/// Tells addresses from accounts, and finds out whether an account exists.
pub struct TargetReader<'a> {
    service: &'a Service,
    directory: Directory,
    /// Whether the directory has every account.
    is_directory_complete: bool,
    /// The accounts that have rules, which can be removed even after the account's keys are gone.
    ruled_accounts: HashMap<AccountId, &'a str>,
    summary: OnceCell<TrafficSummary>,
}

impl Service {
    pub(super) fn targets<'a>(&'a self, book: &'a RuleBook) -> TargetReader<'a> {
        let ruled = book.listed(self.now()).filter_map(|rule| match &rule.effect {
            Effect::Block(Target::Account(account))
            | Effect::Throttle(Target::Account(account), _)
            | Effect::Override { account, .. } => Some((*account, rule.label.as_deref()?)),
            _ => None,
        });
        TargetReader {
            service: self,
            directory: self.directory(),
            is_directory_complete: self.knows_every_account(),
            ruled_accounts: ruled.collect(),
            summary: OnceCell::new(),
        }
    }
}

impl TargetReader<'_> {
    /// An error says which of several targets it is about.
    pub fn read_all(&self, texts: &[String]) -> Result<Vec<Named>, Refusal> {
        let read = |(index, text): (usize, &String)| match self.read(text) {
            Err(Refusal::Failed(status, problem)) if texts.len() > 1 => Err(Refusal::Failed(
                status,
                format!("nothing was changed, because of target number {}: {problem}", index + 1),
            )),
            result => result,
        };
        texts.iter().enumerate().map(read).collect()
    }

    pub fn read(&self, text: &str) -> Result<Named, Refusal> {
        let text = text.trim();
        // A policy file writes `account:NAME`, and a log `account=NAME`.
        if let Some(name) = text.strip_prefix("account:").or(text.strip_prefix("account=")) {
            return self.account(name.trim());
        }
        if let Some((address, _)) = address::parse(text.as_bytes()) {
            return Ok(one_client(address));
        }
        if !is_like_address(text) || self.known_name(AccountId::of(text.as_bytes())).is_some() {
            return self.account(text);
        }
        match config::network(text) {
            Ok(network) => Ok(Named {
                target: Target::Network(network),
                text: address_label(Some(network)),
                note: None,
            }),
            Err(problem) => Err(Refusal::invalid(format!(
                "{} {problem}. For an account, write account:NAME",
                quoted(text)
            ))),
        }
    }

    pub fn account(&self, name: &str) -> Result<Named, Refusal> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Refusal::invalid(format!(
                "a target is an address, a network, or an account's name of up to {MAX_NAME_BYTES} bytes"
            )));
        }
        let id = if name.starts_with(HASHED) {
            let ruled = self.ruled_accounts.keys().copied().find(|id| account_label(*id) == name);
            let unseen = || (404, "no account with that label has had traffic lately".to_owned());
            ruled.or_else(|| self.summary().account_behind(name)).ok_or_else(unseen)?
        } else {
            AccountId::of(name.as_bytes())
        };
        let target = Target::Account(id);
        if let Some(text) = self.known_name(id) {
            return Ok(Named { target, text, note: None });
        }
        if self.is_directory_complete {
            return Err(Refusal::Failed(404, self.why_unknown(name)));
        }
        let note = self.summary().account_behind(&account_label(id)).is_none().then(|| {
            "That was read as an account's name. The limiter has not seen the account lately, and \
             cannot ask whether it exists, so check its spelling."
                .into()
        });
        Ok(Named { target, text: name.into(), note })
    }

    fn known_name(&self, account: AccountId) -> Option<String> {
        let ruled = || self.ruled_accounts.get(&account).map(|name| (*name).into());
        self.directory.holder(account).map(|(name, _)| name.into()).or_else(ruled)
    }

    fn why_unknown(&self, name: &str) -> String {
        const UNKNOWN: &str = "that is neither an address nor an account in the keys file";
        let Directory::File(keys) = &self.directory else { return UNKNOWN.into() };
        if let Found::Valid(_, holder, _) = keys.find(&key_hash(name.as_bytes())) {
            return format!("that is an API key; name its account, {}", quoted(&holder));
        }
        let mut names: Vec<&str> = keys.accounts().map(|(_, name)| name).collect();
        names.sort_unstable();
        if names.is_empty() {
            UNKNOWN.into()
        } else {
            format!("{UNKNOWN}; {}", suggestion(name, &names))
        }
    }

    fn summary(&self) -> &TrafficSummary {
        self.summary.get_or_init(|| self.service.limiter().summary().fleet(self.service.now()))
    }
}

/// One IPv6 client has a whole /64, and can pick a new address from it for each request.
fn one_client(address: IpAddr) -> Named {
    let length = if address.is_ipv4() { 32 } else { Prefixes::default().ipv6 };
    let network = ipnet::IpNet::new(address, length).unwrap_or(address.into()).trunc();
    let note = address.is_ipv6().then(|| {
        "An IPv6 address stands for its /64, which one client usually has. For a single address, add /128."
            .into()
    });
    Named { target: Target::Network(network), text: address_label(Some(network)), note }
}

/// Whether the text was probably meant as an address or a network, however it is mistyped.
fn is_like_address(text: &str) -> bool {
    let numbers = text.split(['.', ',', '/']).filter(|piece| piece.trim().parse::<u32>().is_ok());
    let is_like_ipv4 = numbers.count() >= 2 && !text.contains('@');
    let is_short_hex =
        |piece: &str| piece.len() <= 5 && piece.chars().all(|c| c.is_ascii_hexdigit());
    let groups =
        text.split([':', '/']).filter(|piece| is_short_hex(piece.trim_matches(['[', ']'])));
    is_like_ipv4 || (text.contains(':') && groups.count() >= 2)
}

/// Splits each `PART=VALUE`. They come out sorted, so that their order does not make a new rule.
pub fn conditions(texts: &[String]) -> Result<Vec<(String, String)>, Refusal> {
    if texts.len() > MAX_CONDITIONS {
        return Err(Refusal::invalid(format!(
            "a rule can have at most {MAX_CONDITIONS} conditions"
        )));
    }
    let mut conditions = Vec::new();
    for text in texts {
        let Some((part, value)) = text.split_once('=') else {
            return Err(Refusal::invalid(
                "a condition is PART=VALUE, such as \"header:user-agent=*bot*\"",
            ));
        };
        let part = part.trim();
        let is_header = part.to_ascii_lowercase().starts_with("header:");
        let part = if is_header { part.to_ascii_lowercase() } else { part.into() };
        conditions.push((part, value.trim().to_owned()));
    }
    conditions.sort();
    conditions.dedup();
    Ok(conditions)
}

pub fn duration(text: Option<&str>, default: Millis) -> Result<Millis, Refusal> {
    let Some(text) = text else { return Ok(default) };
    let lasts = config::duration::parse(text)
        .map_err(|problem| Refusal::invalid(format!("the duration {} {problem}", quoted(text))))?;
    if lasts < Millis::SECOND || lasts > LONGEST {
        return Err(Refusal::invalid(format!(
            "a live rule lasts from 1s to {LONGEST}; what should last longer belongs in the policy file"
        )));
    }
    Ok(lasts)
}

/// Reads a rate such as `30/1m`, `30/m` or `30/minute`.
pub fn rate(text: &str) -> Result<Rate, Refusal> {
    let parse = || {
        let (limit, window) = text.split_once('/')?;
        let limit = limit.trim().parse().ok().filter(|limit| *limit > 0)?;
        let is_unit = window.trim().starts_with(|c: char| c.is_ascii_alphabetic());
        let window = if is_unit { format!("1{window}") } else { window.into() };
        Some(Rate { limit, window: config::duration::parse(&window).ok()? })
    };
    parse().ok_or_else(|| {
        Refusal::invalid(format!(
            "the limit {} is not a rate of at least one request, such as 30/1m",
            quoted(text)
        ))
    })
}

pub fn new_limit(text: &str, denomination: Denomination) -> Result<NewLimit, Refusal> {
    let lower = text.trim().to_ascii_lowercase();
    let multiple = |factor: &str| {
        let percent = (factor.trim().parse::<f64>().ok()? * 100.0).round();
        (1.0..=f64::from(u32::MAX)).contains(&percent).then_some(NewLimit::Percent(percent as u32))
    };
    let limit = match lower.strip_suffix('x') {
        Some(factor) => multiple(factor),
        None if lower == "unlimited" => Some(NewLimit::Unlimited),
        None if denomination == Denomination::Money => millionths(&lower).map(NewLimit::Money),
        None => lower.parse().ok().map(NewLimit::Units),
    };
    let number = match denomination {
        Denomination::Count => "a whole number",
        Denomination::Money => "an amount of money such as 12.50",
    };
    limit.ok_or_else(|| {
        Refusal::invalid(format!(
            "the limit {} is not {number}, a multiple such as 2x or 0.5x, or unlimited",
            quoted(text)
        ))
    })
}

pub fn rule_id(text: &str) -> Result<u32, Refusal> {
    let digits = Some(text.trim()).filter(|digits| digits.len() == 8);
    digits.and_then(|digits| u32::from_str_radix(digits, 16).ok()).ok_or_else(|| {
        Refusal::invalid("a rule's id is eight hexadecimal digits, which `levee rules` shows")
    })
}

/// The notes on how these targets were read, each once.
pub fn notes(targets: &[Named]) -> Vec<String> {
    let notes: BTreeSet<&String> = targets.iter().filter_map(|named| named.note.as_ref()).collect();
    notes.into_iter().cloned().collect()
}
