use std::{env, process};

fn main() {
    let program = env::current_exe().map_or_else(|_| "millpond".into(), Into::into);
    process::exit(millpond_cli::main(env::args_os().collect(), vec![program]));
}
