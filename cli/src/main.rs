//! The `levee` command.

mod accounts;
mod admin;
mod apply;
mod changes;
mod check;
mod conditions;
mod cost;
mod describe;
mod describe_adaptation;
mod describe_cost;
mod endpoint;
mod envoy;
mod export;
mod heap;
mod input_file;
mod kubernetes;
mod limiter;
mod limits_table;
mod logging;
mod logs;
mod output;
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
mod terminal;
mod tune;
mod watch;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;
use clap::error::{ContextKind, ContextValue};

/// A rate limiter that runs inside the proxy.
#[derive(Parser)]
#[command(name = "levee", version, after_help = EXIT_STATUS)]
enum Command {
    /// Validate a policy file, and say in plain words what each policy does
    Check(check::Arguments),
    /// Explain the price of a GraphQL query, field by field
    Cost(cost::Arguments),
    /// Start Envoy with the filter before an origin; saving the policy file applies it live
    Run(run::Arguments),
    /// Check a policy file, and give it to an Envoy whose config was exported with --reload-dir
    Apply(apply::Arguments),
    /// Run the central limiter, which holds plan limits for a fleet of proxies
    Serve(serve::Arguments),
    /// Show who is being limited, from a running limiter
    Top(admin::top::Arguments),
    /// Show what is left of each limit for an account or an address
    #[command(mut_arg("account", |arg| arg.help("An account's name, or an address")))]
    Usage(admin::About),
    /// Clear an account's usage, and lift its penalties
    Reset(admin::ResetArguments),
    /// Block or throttle addresses, accounts or kinds of request on every proxy, for a time
    Block(admin::rules::BlockArguments),
    /// Free an address or an account from live blocks and penalties; its limits still apply
    Unblock(admin::rules::UnblockArguments),
    /// Change one account's limit under a policy, for a time
    Override(admin::rules::OverrideArguments),
    /// List the live rules, or end one
    Rules(admin::rules::RulesArguments),
    /// List who changed what on a running limiter, when and why
    Audit(admin::audit::Arguments),
    /// Make a named admin token, and its entry for --admin-tokens
    Token(admin::token::Arguments),
    /// Copy counters, billing history, live rules and the audit log from one store to another
    Copy(store::Arguments),
    /// Write the module, a proxy's config, a table of limits, a month's usage or a JSON Schema
    Export(export::Arguments),
    /// Run logged traffic through the filter
    Replay(replay::Arguments),
    /// Propose limits from logged traffic, as a policy file
    Tune(tune::Arguments),
    /// Run scenarios against a policy file, under a fake clock
    Test(scenario::Arguments),
}

const EXIT_STATUS: &str = "Exit status: 0 for success, 1 for a failed check or test, 2 for bad usage, unreadable input or any other error.";

fn main() -> ExitCode {
    logging::start();
    let result = match Command::try_parse().unwrap_or_else(|error| exit_without_secrets(error)) {
        Command::Check(arguments) => check::run(&arguments),
        Command::Cost(arguments) => cost::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Apply(arguments) => apply::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Top(arguments) => admin::top::run(&arguments),
        Command::Usage(about) => admin::usage(&about),
        Command::Reset(arguments) => admin::reset(&arguments),
        Command::Block(arguments) => admin::rules::block(arguments),
        Command::Unblock(arguments) => admin::rules::unblock(arguments),
        Command::Override(arguments) => admin::rules::add_override(arguments),
        Command::Rules(arguments) => admin::rules::rules(arguments),
        Command::Audit(arguments) => admin::audit::run(&arguments),
        Command::Token(arguments) => admin::token::run(&arguments),
        Command::Copy(arguments) => store::copy(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Test(arguments) => scenario::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
    };
    result.unwrap_or_else(|error| {
        // A broken pipe is not an error. It means that a reader such as `head` has seen enough.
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

/// Exits with clap's error, but hides secrets. clap quotes an unexpected argument, which may be a URL
/// with a password.
fn exit_without_secrets(mut error: clap::Error) -> ! {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand]
    {
        if error.get(kind).is_some_and(|quoted| quoted.to_string().contains('@')) {
            error.insert(kind, ContextValue::String("...".into()));
            error.remove(ContextKind::Suggested);
        }
    }
    error.exit()
}
