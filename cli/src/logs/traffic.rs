//! Reads logs into records that can be visited in order of time, any number of times.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use levee::Config;
use levee::request::is_same_header;
use percent_encoding::percent_decode_str;

use super::bodies::BodyCoverage;
use super::decoder::Decoder;
use super::entries::Entries;
use super::formats::{Client, Fields, Format, Mapping, UNKNOWN_FORMAT};
use super::record::Record;
use super::sorter::Sorter;
use super::unread::UnreadFields;

/// A log is taken to be misread if one client that is not an address has 90% of its requests, and at
/// least 10.
const MISREAD_PERCENT: u64 = 90;
const MISREAD_REQUESTS: u64 = 10;
const SKIPPED_LINES_SHOWN: u64 = 5;
/// Header names are collected only to tell which ones a log lacks, so their number can be capped.
const MAX_HEADER_NAMES: usize = 10_000;
const LINES_PER_PROGRESS: u64 = 16_384;

#[derive(clap::Args)]
pub struct Source {
    /// The logs' format [default: recognised from the lines]
    #[arg(long)]
    format: Option<Format>,
    /// Where a JSON line has time, ip, method, host, path, status, duration, duration_ms, headers, header:NAME, body or response_body
    #[arg(long = "field", value_name = "NAME=PATH", value_parser = Mapping::parse_entry)]
    fields: Vec<(String, String)>,
    /// Access logs, plain or gzip, in any order; - is standard input
    #[arg(required = true, value_name = "LOG")]
    pub logs: Vec<PathBuf>,
}

/// Which parts of a request appear in at least one line of the logs.
#[derive(Default)]
pub struct Contents {
    pub headers: BTreeSet<String>,
    pub response_headers: BTreeSet<String>,
    pub has_host: bool,
    pub has_method: bool,
    pub has_path: bool,
    pub has_status: bool,
    pub has_duration: bool,
    pub bodies: BodyCoverage,
    /// The query parameters and cookies that a policy reads, and that no line has had yet.
    unseen_parameters: Vec<String>,
    /// Whether any log is in a server's format, which leaves things out, and not in Levee's own.
    pub is_partial: bool,
}

#[derive(Default)]
pub struct Traffic {
    records: Sorter,
    pub requests: u64,
    pub skipped: u64,
    period: Option<RangeInclusive<Duration>>,
    pub contents: Contents,
    pub unread_fields: UnreadFields,
    needed_headers: Vec<String>,
    /// Maps the network of each made-up address to the host name that it stands for.
    names: HashMap<String, String>,
}

/// One log, while it is being read.
struct Log {
    place: Place,
    requests: u64,
    not_requests: u64,
    has_path: bool,
    /// The requests of each client that has a name in place of an address.
    named_requests: HashMap<IpAddr, u64>,
}

/// The position of a line in one of the logs. Positions sort in the order of the input.
#[derive(Clone, Copy, Debug)]
pub struct Place(pub u64);

impl Place {
    const LINE_BITS: u32 = 40;

    pub fn log(self) -> usize {
        (self.0 >> Place::LINE_BITS) as usize
    }

    pub fn line(self) -> u64 {
        self.0 & ((1 << Place::LINE_BITS) - 1)
    }
}

impl Traffic {
    /// Reads the logs. Unreadable lines are counted, and the first five are reported. A header or a body
    /// is kept only if one of `configs` could read it.
    pub fn read<'c>(
        source: &Source,
        configs: impl Iterator<Item = &'c Config> + Clone,
    ) -> Result<Traffic> {
        let mut traffic = Traffic {
            needed_headers: configs.clone().flat_map(super::gaps::headers_read).collect(),
            ..Traffic::default()
        };
        traffic.contents.bodies = BodyCoverage::new(configs.clone());
        traffic.contents.unseen_parameters.extend(configs.flat_map(super::gaps::parameters_read));
        traffic.needed_headers.extend(super::gaps::ALWAYS_READ.map(String::from));
        let mapping = Mapping(source.fields.clone());
        let mut not_requests = 0;
        let mut without_paths = Vec::new();
        for (index, path) in (0..).zip(&source.logs) {
            let mut decoder = Decoder::new(source.format, &mapping);
            let mut log = Log {
                place: Place(index << Place::LINE_BITS),
                requests: 0,
                not_requests: 0,
                has_path: false,
                named_requests: HashMap::new(),
            };
            let read = traffic.read_log(path, &mut decoder, &mut log);
            not_requests += log.not_requests;
            read.with_context(|| format!("cannot read {}", path.display()))?;
            if log.requests > 0 && !log.has_path {
                without_paths.push(path);
            }
            traffic.contents.is_partial |= !mapping.is_empty()
                || decoder.format().is_some_and(|format| format != Format::Json);
        }
        // If another log has paths, no policy is left out, so this warning is the only sign of the
        // problem.
        for path in without_paths.into_iter().filter(|_| traffic.contents.has_path) {
            let problem =
                format!("{} lacks the path, so its requests count as ones for /", path.display());
            log::warn!("{}", traffic.unread_fields.explain(&problem));
        }
        if not_requests > 0 {
            let kinds = "such as TCP connections, broken handshakes or a CDN's own subrequests";
            if traffic.requests == 0 {
                bail!("there are no requests to replay; the log has only other lines, {kinds}");
            }
            eprintln!("left out {not_requests} of the lines as not being requests, {kinds}");
        }
        if traffic.requests == 0 {
            bail!("there are no requests to replay; the input is empty");
        }
        Ok(traffic)
    }

    /// Returns the period from the first request to the last.
    pub fn period(&self) -> RangeInclusive<Duration> {
        self.period.clone().unwrap_or(Duration::ZERO..=Duration::ZERO)
    }

    /// Returns a client's label, or its host name if the label is a made-up address.
    pub fn name<'a>(&'a self, label: &'a str) -> &'a str {
        self.names.get(label).map_or(label, String::as_str)
    }

    /// Visits every record in order of time. `doing` labels the progress bar.
    pub fn for_each(
        &mut self,
        doing: &'static str,
        mut visit: impl FnMut(Place, Record) -> Result<()>,
    ) -> Result<()> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%")?;
        let progress = ProgressBar::new(self.requests).with_style(style).with_message(doing);
        let mut visited = 0;
        let result = self.records.for_each(|(_, place), bytes| {
            visited += 1;
            if visited % LINES_PER_PROGRESS == 0 {
                progress.set_position(visited);
            }
            visit(Place(place), postcard::from_bytes(bytes)?)
        });
        progress.finish_and_clear();
        result
    }

    fn read_log(&mut self, path: &Path, decoder: &mut Decoder, log: &mut Log) -> Result<()> {
        let mut entries = Entries::open(path)?;
        let progress = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("Reading line {human_pos}")?);
        let mut first_problem = None;
        loop {
            let problem = match entries.read()? {
                Some(entry) => {
                    log.place.0 += 1;
                    decoder.decode(entry, &mut |fields| self.add(fields, log))?
                }
                None => match decoder.take_unfinished() {
                    Some(problem) => Some(problem),
                    None => break,
                },
            };
            let line = log.place.line();
            if line.is_multiple_of(LINES_PER_PROGRESS) {
                progress.set_position(line);
            }
            if let Some(problem) = problem {
                self.skipped += 1;
                if self.skipped <= SKIPPED_LINES_SHOWN {
                    progress.suspend(|| eprintln!("{}:{line}: skipped: {problem}", path.display()));
                }
                first_problem.get_or_insert(problem);
            }
        }
        progress.finish_and_clear();
        self.check_clients(log)?;
        match (first_problem.filter(|_| log.requests == 0), decoder.format()) {
            (Some(_), Some(Format::Envoy)) => bail!(
                "no line has a client address. Envoy's default format logs only X-Forwarded-For; set \
                 use_remote_address: true, or log %DOWNSTREAM_REMOTE_ADDRESS% as JSON and use --field"
            ),
            (Some(problem), _) if problem == UNKNOWN_FORMAT => bail!(
                "no line is readable. The first is not, as {problem}. Convert the log to Levee's JSON \
                 Lines, with one object for each request, such as \
                 {{\"time\": \"2027-01-01T00:00:00Z\", \"ip\": \"203.0.113.7\", \"method\": \"GET\", \"path\": \"/\"}}"
            ),
            (Some(problem), _) => bail!(self.unread_fields.explain(&format!(
                "no line is readable. The first is not, as {problem}. Try --format, or for JSON with one object a line --field"
            ))),
            (None, _) => Ok(()),
        }
    }

    /// Fails if nearly all requests come from one client that is not an address. In an unforeseen
    /// format, a fixed word may stand where the client is expected.
    fn check_clients(&self, log: &Log) -> Result<()> {
        if let Some((stand_in, &requests)) =
            log.named_requests.iter().max_by_key(|(_, count)| **count)
            && requests >= MISREAD_REQUESTS
            && requests * 100 >= log.requests * MISREAD_PERCENT
        {
            bail!(
                "{requests} of its {} requests come from one client, \"{}\", which is not an address, so the \
                 log is probably misread. Put the client's address first in each line, or for JSON use --field ip=PATH",
                log.requests,
                self.name(&format!("{stand_in}/64"))
            );
        }
        Ok(())
    }

    /// Adds one line's request. Returns what is wrong with the line, if anything.
    fn add(&mut self, fields: Fields, log: &mut Log) -> Result<Option<String>> {
        if fields.is_not_a_request {
            log.not_requests += 1;
            return Ok(None);
        }
        self.unread_fields.note(&fields.unread_names);
        let (has_method, has_path) = (fields.method.is_some(), fields.target.is_some());
        let has_foreign_names = fields.has_foreign_names;
        self.contents.has_status |= fields.status.is_some();
        self.contents.has_duration |= !fields.duration.is_zero();
        let (mut record, client) = match fields.into_record() {
            Ok(read) => read,
            Err(problem) => return Ok(Some(problem.into())),
        };
        self.contents.is_partial |= has_foreign_names;
        self.contents.has_method |= has_method;
        self.contents.has_path |= has_path;
        log.has_path |= has_path;
        if let (Client::Named(name), IpAddr::V6(address)) = (client, record.peer) {
            self.names.entry(format!("{address}/64")).or_insert_with(|| name.into());
            *log.named_requests.entry(record.peer).or_default() += 1;
        }
        record.headers.retain(|header| {
            self.needed_headers.iter().any(|name| is_same_header(header.name.as_bytes(), name))
        });
        self.contents.note(&record);
        if record.bodies.is_some() && !self.contents.bodies.note(&record) {
            record.bodies = None;
        }
        let period = self.period.get_or_insert(record.time..=record.time);
        *period = record.time.min(*period.start())..=record.time.max(*period.end());
        self.requests += 1;
        log.requests += 1;
        self.records.push((record.time.as_micros() as u64, log.place.0), |out| {
            Ok(postcard::to_io(&record, out).map(drop)?)
        })?;
        Ok(None)
    }
}

impl Contents {
    pub fn has_parameter(&self, name: &str) -> bool {
        !self.unseen_parameters.iter().any(|unseen| unseen == name)
    }

    fn note(&mut self, record: &Record) {
        self.has_host |= !record.host.is_empty();
        let cookies = record
            .headers
            .iter()
            .filter(|header| header.name == "cookie")
            .map(|header| &*header.value);
        let lists = record.path.split_once('?').map(|(_, query)| query).into_iter().chain(cookies);
        let names = lists
            .flat_map(|list| list.split(['&', ';']))
            .filter_map(|pair| Some(pair.split_once('=')?.0.trim()));
        self.unseen_parameters
            .retain(|wanted| names.clone().all(|name| percent_decode_str(name).ne(wanted.bytes())));
        for (names, headers) in [
            (&mut self.headers, &record.headers),
            (&mut self.response_headers, &record.response_headers),
        ] {
            for header in headers {
                if names.len() < MAX_HEADER_NAMES && !names.contains(&*header.name) {
                    names.insert(header.name.to_string());
                }
            }
        }
    }
}
