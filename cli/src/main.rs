//! The `levee` command.

mod check;
mod endpoint;
mod envoy;
mod export;
mod input_file;
mod limiter;
mod logging;
mod logs;
mod markup;
mod peaks;
mod policy_json;
mod replay;
mod report;
mod run;
mod scenario;
mod serve;
mod signals;
mod store;
mod summary;
mod tune;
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
    /// Copy usage from one store to another
    Copy(store::Arguments),
    /// Write the module, an Envoy config or a JSON Schema
    Export(export::Arguments),
    /// Run logged traffic through the filter
    Replay(replay::Arguments),
    /// Propose limits from logged traffic, as a policy file
    Tune(tune::Arguments),
    /// Run scenarios against a policy file, under a fake clock
    Test(scenario::Arguments),
}

const EXIT_STATUS: &str = "Exit status: 0 for success, 1 for a failed check or test, 2 for bad usage or unreadable input.";

fn main() -> ExitCode {
    logging::start();
    let result = match Command::parse() {
        Command::Check(arguments) => check::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Copy(arguments) => store::copy(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Test(arguments) => scenario::run(&arguments),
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
