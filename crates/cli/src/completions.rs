//! `completions`.

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use millpond::Result;

use crate::{args::Cli, output};

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible(&Cli::command()), "millpond", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end())
}

/// The generators would offer hidden commands and flags too.
fn visible(command: &Command) -> Command {
    let shown = Command::new(command.get_name().to_owned())
        .args(command.get_arguments().filter(|argument| !argument.is_hide_set()))
        .groups(command.get_groups().filter(|group| group.is_required_set()))
        .subcommands(command.get_subcommands().filter(|inner| !inner.is_hide_set()).map(visible));
    let shown = command.get_about().cloned().into_iter().fold(shown, Command::about);
    command.get_version().map(str::to_owned).into_iter().fold(shown, Command::version)
}
