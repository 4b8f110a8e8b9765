//! Runs the CLI, and asserts on its output.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;
use tokio::task::block_in_place;

use crate::examples::find_artifact;

/// Builds a CLI command with the words of `line` as arguments, and an empty environment.
pub fn build_command(line: &str) -> Command {
    let mut command = Command::new(find_artifact("bin/surebus"));
    command.env_clear().args(line.split_whitespace());
    command
}

pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` until it exits. The CLI's own timeouts bound the wait.
pub fn run_process(command: &mut Command, input: &[u8]) -> CommandOutput {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = block_in_place(|| {
        std::thread::scope(|scope| {
            // The write may fail, because the command need not read its input.
            scope.spawn(move || drop(stdin.write_all(input)));
            child.wait_with_output().unwrap()
        })
    });
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    CommandOutput { code: output.status.code().unwrap_or(-1), stdout, stderr }
}

impl CommandOutput {
    /// Asserts the exit code, and that each of `phrases` is in stdout or stderr.
    #[track_caller]
    pub fn assert_exit_code(self, code: i32, phrases: &[&str]) -> Self {
        let output = self.combined_output();
        assert_eq!(self.code, code, "{output}");
        for phrase in phrases {
            assert!(output.contains(phrase), "{phrase:?} is not in:\n{output}");
        }
        self
    }

    /// Asserts that the command succeeded and printed `phrase`.
    #[track_caller]
    pub fn assert_contains(self, phrase: &str) -> Self {
        self.assert_exit_code(0, &[phrase])
    }

    #[track_caller]
    pub fn assert_not_contains(self, phrase: &str) -> Self {
        assert!(
            !self.combined_output().contains(phrase),
            "{phrase:?} is in:\n{}",
            self.combined_output()
        );
        self
    }

    /// Asserts that the command succeeded, and parses its `--json` output.
    #[track_caller]
    pub fn parse_rows(self) -> Vec<Value> {
        parse_json_lines(&self.assert_exit_code(0, &[]).stdout)
    }

    pub fn combined_output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

pub fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns `field` of each row as a string.
pub fn extract_column(rows: &[Value], field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    rows.iter().map(|row| text(&row[field])).collect()
}
