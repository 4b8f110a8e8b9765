//! Checks docs/cli.md and docs/runbook.md against the CLI's help output.

use std::collections::BTreeSet;

use super::output::{build_command, run_process};

const REFERENCE: &str = include_str!("../../../../docs/cli.md");
const RUNBOOK: &str = include_str!("../../../../docs/runbook.md");

fn extract_options(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let is_option = |word: &&str| {
        word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic))
    };
    words.filter(is_option).map(str::to_owned).collect()
}

/// Returns every command under `path` that has no subcommands, with its options.
fn list_leaf_commands(path: &str) -> Vec<(String, BTreeSet<String>)> {
    let help =
        run_process(&mut build_command(&format!("{path} -h")), b"").assert_exit_code(0, &[]).stdout;
    let Some((_, listed)) = help.split_once("Commands:\n") else {
        return vec![(path.trim().to_owned(), extract_options(&help))];
    };
    let names = listed.lines().map_while(|line| line.split_whitespace().next());
    names
        .filter(|name| *name != "help")
        .flat_map(|name| list_leaf_commands(&format!("{path} {name}")))
        .collect()
}

#[test]
fn the_reference_has_every_command_and_option_and_no_other() {
    let commands = list_leaf_commands("");
    assert!(commands.len() >= 20, "{commands:?}");
    for (command, _) in &commands {
        assert!(REFERENCE.contains(&format!("`{command}")), "`{command}` is not in the reference");
    }
    let known: BTreeSet<_> = commands.into_iter().flat_map(|(_, options)| options).collect();
    let lines = REFERENCE.lines().filter(|line| !line.contains("cargo "));
    assert_eq!(extract_options(&lines.collect::<Vec<_>>().join("\n")), known);
}

#[test]
fn every_example_is_valid_except_for_its_missing_url() {
    let lines = REFERENCE.lines().chain(RUNBOOK.lines());
    let examples: Vec<_> = lines
        .flat_map(|line| line.split(" | "))
        .filter_map(|command| command.strip_prefix("surebus "))
        .collect();
    assert!(examples.len() >= 20, "{examples:?}");
    let empty = tempfile::tempdir().unwrap();
    for example in examples {
        let line = example.split(['>', '#']).next().unwrap();
        let output = run_process(build_command(line).current_dir(&empty), b"");
        assert!(
            output.code == 0 || output.stderr.contains("_URL, or pass"),
            "{example}\n{}",
            output.stderr
        );
    }
}
