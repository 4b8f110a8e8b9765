//! A mutation fuzzer that runs as an ordinary test. It is not guided by coverage.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use fastrand::Rng;

use crate::host::read_env_var;

/// The number of inputs per parser, unless `SUREBUS_TEST_FUZZ` is set.
const DEFAULT_INPUT_COUNT: usize = 2000;

/// Boundary values for lengths, counts and signs, and delimiters and escapes of text formats.
const TOKENS: &[&[u8]] = &[
    b"\x00",
    b"\xff",
    b"\x80",
    b"\x00\x00\x00\x00",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"0",
    b"-1",
    b"4294967295",
    b"9223372036854775807",
    b"-9223372036854775808",
    b"18446744073709551615",
    b"1e999",
    b"%",
    b"%00",
    b"%ff",
    b"\"",
    b"\\",
    b"[",
    b"]",
    b"\xc3\xa9",
    b"\xc4\xb0",
    b"\xf0\x9f\x92\xb8",
];

/// Calls `parse` with each of `samples`, and then with mutations of them. A panic fails the test,
/// and its input is printed.
///
/// If `SUREBUS_TEST_FUZZ` is set to a duration, the test runs for that duration.
pub fn fuzz(samples: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8])) {
    let duration = read_env_var("SUREBUS_TEST_FUZZ").map(|text| {
        humantime::parse_duration(&text)
            .expect("SUREBUS_TEST_FUZZ must be a duration, such as `30s`")
    });
    let started_at = Instant::now();
    for (input_index, input) in generate_mutations(samples).enumerate() {
        if duration
            .map_or(input_index >= DEFAULT_INPUT_COUNT, |duration| started_at.elapsed() >= duration)
        {
            return println!("{input_index} inputs");
        }
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| parse(&input))) {
            eprintln!("input {input_index}: b\"{}\"", input.escape_ascii());
            resume_unwind(panic);
        }
    }
}

/// Returns `samples`, followed by an infinite sequence of mutations. The sequence is deterministic.
pub fn generate_mutations(samples: &[impl AsRef<[u8]>]) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = Rng::with_seed(1);
    samples.iter().cycle().enumerate().map(move |(index, sample)| {
        let mut input = sample.as_ref().to_vec();
        if index >= samples.len() {
            for _ in 0..1 << rng.u8(0..4) {
                mutate(&mut input, samples[rng.usize(..samples.len())].as_ref(), &mut rng);
            }
        }
        input
    })
}

fn mutate(input: &mut Vec<u8>, other_sample: &[u8], rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let mut end = input.len().min(start + rng.usize(..8));
    let replacement = match rng.u8(..8) {
        0 => Vec::new(),
        1 => vec![rng.u8(..)],
        2 => input[start..end].iter().map(|byte| byte ^ (1 << rng.u8(..8))).collect(),
        3 => input[start..end].repeat(1 << rng.u8(1..7)),
        4 => {
            let source_start = rng.usize(..=other_sample.len());
            other_sample[source_start..other_sample.len().min(source_start + rng.usize(..32))]
                .to_vec()
        }
        5 if rng.u8(..4) == 0 => {
            end = input.len();
            Vec::new()
        }
        choice => {
            let token = TOKENS[rng.usize(..TOKENS.len())];
            if choice == 6 {
                // Overwriting the same number of bytes keeps a binary format's length fields valid.
                end = input.len().min(start + token.len());
            }
            token.to_vec()
        }
    };
    input.splice(start..end, replacement);
}
