//! Truncation of text and headers to a size limit.

use std::{borrow::Cow, cmp::Reverse};

use super::{
    envelope::{Envelope, header_size},
    header_names,
};

/// The length to which the error header and the list of dropped headers are truncated.
const SHORT_TEXT_BYTES: usize = 256;

/// Truncates `text` to `max_bytes` at a character boundary, and marks the cut with an ellipsis.
pub(crate) fn truncate_text(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let end = text.floor_char_boundary(max_bytes.saturating_sub('…'.len_utf8()));
    format!("{}…", &text[..end]).into()
}

/// Reduces the headers to `max_bytes`. Another producer may have left no space for the library's.
///
/// The error text is shortened first. Then the largest headers are dropped, the library's last, and
/// the header `surebus-dropped-headers` lists them.
pub(crate) fn trim_headers(envelope: &mut Envelope, max_bytes: usize) {
    if envelope.headers_size() <= max_bytes {
        return;
    }
    if let Some(error) = envelope.header(header_names::ERROR) {
        let short_error = truncate_text(error, SHORT_TEXT_BYTES).into_owned();
        envelope.set_header(header_names::ERROR, short_error);
    }
    if envelope.headers_size() <= max_bytes {
        return;
    }
    let is_library_header = |name: &str| {
        (header_names::is_reserved(name) && !name.starts_with(header_names::ORIGINAL_PREFIX))
            || name == header_names::CLAIM_CHECK
    };
    let mut sizes: Vec<_> = envelope
        .headers
        .iter()
        .map(|(name, value)| (name.clone(), header_size(name, value)))
        .collect();
    sizes.sort_by_key(|(name, size)| (is_library_header(name), Reverse(*size)));
    let mut excess_bytes =
        (envelope.headers_size() + 2 * SHORT_TEXT_BYTES).saturating_sub(max_bytes);
    let mut dropped_names = Vec::new();
    for (name, size) in sizes {
        if excess_bytes == 0 {
            break;
        }
        excess_bytes = excess_bytes.saturating_sub(size);
        envelope.headers.remove(&name);
        dropped_names.push(name);
    }
    let dropped_names = dropped_names.join(",");
    envelope
        .set_header(header_names::DROPPED_HEADERS, truncate_text(&dropped_names, SHORT_TEXT_BYTES));
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::fuzz::build_proptest_config())]

        #[test]
        fn headers_are_trimmed_to_the_limit_only_when_they_exceed_it(
            sizes in btree_map("[a-z]{1,40}", 0..3000usize, 0..12),
            error in "\\PC{0,1500}",
        ) {
            let headers = sizes.into_iter().map(|(name, size)| (name, "x".repeat(size).into())).collect();
            let mut before = Envelope { headers, ..Envelope::default() };
            before.set_header(header_names::ERROR, error);
            before.set_header(header_names::REASON, "permanent");
            let mut after = before.clone();
            trim_headers(&mut after, 8192);

            prop_assert!(after.headers_size() <= 8192);
            prop_assert_eq!(after.header(header_names::REASON), Some("permanent"));
            prop_assert_eq!(after == before, before.headers_size() <= 8192);
            let has_dropped = before.headers.keys().any(|name| !after.headers.contains_key(name));
            prop_assert_eq!(has_dropped, after.header(header_names::DROPPED_HEADERS).is_some());
        }
    }
}
