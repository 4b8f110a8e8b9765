//! The compiler errors for an invalid handler or message. Only the text that surebus supplies is
//! checked, since the rest depends on the compiler's version.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use crate::examples::{find_artifact, list_artifact_directories};

const PRELUDE: &str = r#"
use serde::{Deserialize, Serialize};
use surebus::prelude::*;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "charge")]
struct Charge;

type Done = Result<(), HandlerError>;
"#;

const SIGNATURE: &str = "`async fn(message: M, ctx: Context<State>) -> Result<(), HandlerError>`";

/// Type-checks `source`, and returns the compiler's error output.
fn compile(source: &str) -> String {
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata=-", "-Awarnings"]);
    for name in ["surebus", "serde"] {
        rustc.arg("--extern").arg(format!("{name}={}", find_artifact(name).display()));
    }
    for directory in list_artifact_directories() {
        rustc.arg("-L").arg(format!("dependency={}", directory.display()));
    }
    rustc.current_dir(env!("CARGO_TARGET_TMPDIR"));
    let rustc = rustc.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut rustc = rustc.spawn().unwrap();
    write!(rustc.stdin.take().unwrap(), "{PRELUDE}{source}").unwrap();
    let output = rustc.wait_with_output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn assert_one_error(source: &str, phrases: &[&str]) {
    let errors = compile(source);
    for phrase in phrases.iter().chain(&["due to 1 previous error"]) {
        assert!(errors.contains(phrase), "{phrase:?} is not in:\n{errors}");
    }
}

fn build_handler_source(signature: &str) -> String {
    format!(
        r#"{signature} {{ unimplemented!() }}
        fn endpoint() -> Endpoint {{ Endpoint::new("e").handler(Handler::new("h", handle)) }}"#
    )
}

#[test]
fn a_valid_handler_compiles() {
    assert_eq!(
        compile(&build_handler_source("async fn handle(_: Charge, _: Context<()>) -> Done")),
        ""
    );
}

#[test]
fn the_error_for_an_invalid_signature_shows_the_expected_one() {
    let cases = [
        ("async fn handle(_: Charge) -> Done", SIGNATURE),
        ("async fn handle(_: Context<()>, _: Charge) -> Done", SIGNATURE),
        ("async fn handle(_: Charge, _: Context<()>) -> Result<(), String>", SIGNATURE),
        ("async fn handle(_: Charge, _: Context<()>)", SIGNATURE),
        ("fn handle(_: Charge, _: Context<()>) -> Done", SIGNATURE),
        ("async fn handle(_: &Charge, _: Context<()>) -> Done", "taken by value"),
        ("async fn handle(_: String, _: Context<()>) -> Done", "derives `Message`"),
    ];
    for (signature, expected_fix) in cases {
        assert_one_error(&build_handler_source(signature), &["is not a handler", expected_fix]);
    }
}

#[test]
fn the_error_for_sending_a_non_message_suggests_the_derive() {
    let source = r#"fn send(ctx: Context<()>) { ctx.send("e", &7u8); }"#;
    assert_one_error(
        source,
        &["`u8` is not a message", "#[derive(Serialize, Deserialize, Message)]"],
    );
}

#[test]
fn each_error_of_the_derive_suggests_a_fix() {
    let cases = [
        ("struct M;", "add `#[message(name = "),
        (r#"#[message(name = "m")] struct M<T>(T);"#, "cannot be generic"),
        (r#"#[message(name = "")] struct M;"#, "cannot be empty"),
        (r#"#[message(name = "Big Name")] struct M;"#, "change the name, or add `topic"),
        (r#"#[message(name = "m", name = "n")] struct M;"#, "given twice"),
        (r#"#[message(name = "m", former_name = "old")] struct M;"#, "add `topic = \"old\"`"),
        (r#"#[message(name = "m", former_topic = "Old")] struct M;"#, "change the name"),
        (r#"#[message(name = "m", queue = "q")] struct M;"#, "`message` takes `name`"),
    ];
    for (item, expected_fix) in cases {
        assert_one_error(
            &format!("#[derive(Serialize, Deserialize, Message)] {item}"),
            &[expected_fix],
        );
    }
}
