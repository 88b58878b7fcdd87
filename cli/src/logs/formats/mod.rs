//! The formats that servers write. Each turns a line into [`Fields`], and those become a record.
//!
//! No error quotes its line, since that may hold a key.

mod fields;
mod json;
mod text;

use clap::ValueEnum;
pub use fields::{Client, Fields};
pub use json::Mapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Levee's own JSON Lines, or other JSON with --field
    Json,
    Istio,
    EnvoyGateway,
    Caddy,
    Cloudflare,
    /// Envoy's or Istio's default text
    Envoy,
    /// Common and Combined, as Apache and nginx write them
    #[value(alias = "common", alias = "apache", alias = "nginx")]
    Combined,
    Alb,
    Cloudfront,
}

/// Reads the lines of one log.
pub struct Reader {
    /// `None` until a line has shown it.
    pub format: Option<Format>,
    mapping: Mapping,
    cloudfront_columns: Vec<String>,
}

impl Reader {
    pub fn new(format: Option<Format>, mapping: &Mapping) -> Reader {
        let format = format.or((!mapping.is_empty()).then_some(Format::Json));
        Reader {
            format,
            mapping: mapping.clone(),
            cloudfront_columns: text::cloudfront_columns(text::CLOUDFRONT_COLUMNS),
        }
    }

    /// Takes in a line that describes the log, and returns whether it was one.
    pub fn is_directive(&mut self, line: &str) -> bool {
        if let Some(names) = line.strip_prefix("#Fields:") {
            self.cloudfront_columns = text::cloudfront_columns(names);
        }
        line.starts_with('#')
    }

    pub fn read<'l>(&mut self, line: &'l str) -> Result<Fields<'l>, String> {
        if let Some(format) = self.format {
            return self.read_as(format, line);
        }
        let is_json = line.starts_with('{');
        let fits = |format: &Format| {
            self.read_as(*format, line)
                .is_ok_and(|fields| fields.time.is_some() && (!is_json || fields.client.is_some()))
        };
        self.format = Format::value_variants().iter().copied().find(fits);
        match self.format {
            Some(format) => self.read_as(format, line),
            // This names what a line of Levee's own format lacks.
            None if is_json => self.read_as(Format::Json, line),
            None => Err("it is in no format that Levee knows".into()),
        }
    }

    fn read_as<'l>(&self, format: Format, line: &'l str) -> Result<Fields<'l>, String> {
        let misfit = |name| format!("it is not in the {name} format");
        match format {
            Format::Envoy => text::envoy(line).ok_or_else(|| misfit("Envoy")),
            Format::Combined => text::combined(line).ok_or_else(|| misfit("Common or Combined")),
            Format::Alb => text::alb(line).ok_or_else(|| misfit("ALB")),
            Format::Cloudfront => {
                text::cloudfront(line, &self.cloudfront_columns).ok_or_else(|| misfit("CloudFront"))
            }
            _ => json::read(line, format, &self.mapping),
        }
    }
}
