//! The `levee` command.

mod check;
mod endpoint;
mod envoy;
mod export;
mod input_file;
mod limiter;
mod logging;
mod replay;
mod run;
mod serve;
mod signals;
mod watch;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

/// A rate limiter that runs inside the proxy.
#[derive(Parser)]
#[command(name = "levee", version, after_help = EXIT_STATUS)]
enum Command {
    /// Validate a policy file, and say in plain words what each policy does
    Check(check::Arguments),
    /// Start Envoy with the filter before an origin; saving the policy file applies it live
    Run(run::Arguments),
    /// Run the central limiter, which holds plan limits for a fleet of proxies
    Serve(serve::Arguments),
    /// Write the module, an Envoy config or the policy file's JSON Schema
    Export(export::Arguments),
    /// Run logged traffic through the filter
    Replay(replay::Arguments),
}

const EXIT_STATUS: &str = "Exit status: 0 for success, 1 for a failed check or test, 2 for bad usage or unreadable input.";

fn main() -> ExitCode {
    logging::start();
    let result = match Command::parse() {
        Command::Check(arguments) => check::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has simply seen enough.
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|io| io.kind() == ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        eprintln!("levee: {error:#}");
        ExitCode::from(2)
    })
}
