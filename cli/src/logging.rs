//! Sends Levee's own log lines to standard error.

use std::io::Write;

struct Logger;

impl log::Log for Logger {
    /// Libraries stay silent, since their lines could hold a URL's secrets.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("levee")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            // A full disk under the log must not end the server.
            let _ = std::io::stderr().write_all(format!("levee: {}\n", record.args()).as_bytes());
        }
    }

    fn flush(&self) {}
}

pub fn start() {
    let _ = log::set_logger(&Logger);
    log::set_max_level(log::LevelFilter::Info);
}
