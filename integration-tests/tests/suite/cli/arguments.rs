//! Argument parsing, input validation and connection errors, which need no external broker.

use std::net::TcpListener;

use super::output::{CommandOutput, build_command, extract_column, run_process};
use crate::servers::{Proxy, asb::DedicatedServer};

const SECRET: &str = "hunter2";

fn run_in_memory(line: &str, input: impl AsRef<[u8]>) -> CommandOutput {
    run_process(build_command(line).env("BUS_URL", "memory://"), input.as_ref())
}

#[test]
fn capabilities_and_completions_need_no_connection() {
    let url = "--url amqp://127.0.0.1:1";
    run_process(&mut build_command(&format!("capabilities {url}")), b"")
        .assert_exit_code(0, &["emulated", "max body size"]);
    let described =
        run_process(&mut build_command(&format!("capabilities {url} --json")), b"").parse_rows();
    assert_eq!(described[0]["scheduled_publish"], "unsupported");
    for shell in ["bash", "zsh", "fish"] {
        run_process(&mut build_command(&format!("completions {shell}")), b"")
            .assert_contains("drop-pending");
    }
    run_process(&mut build_command("status"), b"").assert_exit_code(2, &["BUS_URL"]);
}

#[test]
fn replay_and_purge_require_a_valid_filter_or_all() {
    let cases = [
        ("errors replay a", "--all"),
        ("skipped purge a --yes --limit 5", "--all"),
        ("faults purge a --yes --error=", "--error"),
        ("errors purge a --all --id b", "cannot be used with"),
        ("errors replay a --all --rate 0", "--rate"),
        ("errors replay a --id b --id c --body -", "one --id"),
        ("errors list a --reason exhaused", "expected a reason"),
    ];
    for (line, cause) in cases {
        run_in_memory(line, "").assert_exit_code(2, &[cause]);
    }
}

#[test]
fn invalid_or_ambiguous_input_is_rejected_with_its_cause() {
    let cases: [(&str, &[u8], &str); 10] = [
        ("", b" \r\n", "no message"),
        ("", b"{}\n{\"card\":SECRET}", "line 2 column 9"),
        ("", b"{\"name\":\"Zo\xeb\"}", "save it as UTF-8"),
        ("", b"{\0}\0", "save it as UTF-8"),
        ("", b"[{}, {}]", "--array split"),
        ("--array split", b"{}", "not one array"),
        ("--id a", b"{} {}", "--id-from"),
        ("--id-from /n", b"{\"n\":1.5}", "string or integer"),
        ("--header surebus-id=a", b"{}", "cannot name a header"),
        ("no-such-file", b"", "no-such-file: cannot read"),
    ];
    for (options, input, cause) in cases {
        run_in_memory(&format!("send a --type t {options}"), input)
            .assert_exit_code(2, &[cause])
            .assert_not_contains("SECRET");
    }
    run_in_memory("send a --type t --array whole --dry-run", "[1, 2]")
        .assert_contains("Would send 1 message");
    run_in_memory("provision -", "{}").assert_exit_code(2, &["standard input", "not a topology"]);
    run_in_memory("provision -", "\u{feff}{\"version\":1,\r\n\"endpoints\":[{\"name\":\"a\"}]}")
        .assert_contains("1 endpoint");
}

#[test]
fn input_over_a_limit_is_rejected_even_if_it_is_infinite() {
    for line in ["send a --type t", "provision", "errors replay a --id b --body"] {
        run_in_memory(&format!("{line} /dev/zero"), "")
            .assert_exit_code(2, &["over the limit of 256 MiB"]);
    }
    run_in_memory("send a --type t", "1\n".repeat(1_000_001))
        .assert_exit_code(2, &["over 1000000 messages"]);
}

#[test]
fn a_credential_in_any_argument_is_never_printed() {
    // The listener reserves the port until the test ends. The proxy closes every connection.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(&format!("tcp://{}", listener.local_addr().unwrap()));
    proxy.refuse_connections(true);
    let address = format!("127.0.0.1:{}", proxy.port());
    let urls = [
        format!("amqp://user:{SECRET}@{address}"),
        format!("kafka://user:{SECRET}@{address}?connection_timeout=1s"),
        format!(
            "Endpoint=sb://{address};SharedAccessKeyName=k;SharedAccessKey={SECRET};UseDevelopmentEmulator=true"
        ),
    ];
    for url in &urls {
        let run_cli = |line: &str| {
            run_process(build_command(line).env("BUS_URL", url).env("DATABASE_URL", url), b"")
        };
        for line in
            ["--help", "errors list --help", "outbox list -h", "completions bash", "capabilities"]
        {
            run_cli(line).assert_exit_code(0, &[]).assert_not_contains(SECRET);
        }
        run_cli("status a").assert_exit_code(4, &["cannot"]).assert_not_contains(SECRET);
        run_cli("doctor")
            .assert_exit_code(4, &["connection", "check the URL's host"])
            .assert_not_contains(SECRET);
        let quoted = format!("{url}\"");
        for line in [
            url,
            &format!("status {quoted}"),
            &format!("doctor --json={url}"),
            &format!("provision {url}"),
        ] {
            run_cli(line).assert_exit_code(2, &["<a URL>"]).assert_not_contains(SECRET);
        }
    }
    run_process(&mut build_command(&format!("doctor --url {}?unknown={SECRET}", urls[0])), b"")
        .assert_exit_code(2, &["URL", "unknown"])
        .assert_not_contains(SECRET);
}

#[test]
fn doctor_distinguishes_a_wrong_key_from_an_outage_and_status_lists_every_endpoint() {
    let server = DedicatedServer::start();
    let run_cli = |url: &str, line: &str, input: &str| {
        run_process(build_command(line).env("BUS_URL", url), input.as_bytes())
    };
    run_cli(&server.url().replace("SAS_KEY_VALUE", SECRET), "doctor", "")
        .assert_exit_code(1, &["access", "check the key"])
        .assert_not_contains(SECRET);
    run_cli(&server.url(), "status", "").assert_contains("There are no endpoints");
    run_cli(
        &server.url(),
        "provision -",
        r#"{"version":1,"endpoints":[{"name":"b"},{"name":"a"}]}"#,
    )
    .assert_contains("2");
    server.create_queue("external");
    assert_eq!(
        extract_column(&run_cli(&server.url(), "status --json", "").parse_rows(), "endpoint"),
        ["a", "b"]
    );
}
