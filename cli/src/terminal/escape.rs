//! Escapes untrusted message text, so that it cannot control the terminal.

use std::fmt::Write;

/// Whether `c` is a control character, a line or paragraph separator, or a bidirectional control.
fn needs_escape(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_unsafe(text: &str, write_escape: impl Fn(&mut String, char)) -> String {
    let mut safe = String::with_capacity(text.len());
    text.chars()
        .for_each(|c| if needs_escape(c) { write_escape(&mut safe, c) } else { safe.push(c) });
    safe
}

/// Returns `text` as one line, with escapes such as `\n` and `\u{1b}`.
pub(crate) fn escape(text: &str) -> String {
    replace_unsafe(text, |safe, c| safe.extend(c.escape_default()))
}

/// Like [`escape`], but preserves line breaks.
pub(super) fn escape_lines(text: &str) -> String {
    text.split('\n').map(escape).collect::<Vec<_>>().join("\n")
}

/// Escapes compact JSON without changing its value. serde escapes only what JSON requires, which
/// excludes the C1 controls.
pub(super) fn escape_json(json: &str) -> String {
    replace_unsafe(json, |safe, c| {
        let _ = write!(safe, "\\u{:04x}", u32::from(c));
    })
}
