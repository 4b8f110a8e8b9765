//! Converts the errors of the HTTP management API.

use std::error::Error as _;

use super::client_error::ClientError;

/// Returns the `Detail` element of an error response, or else the start of `body`.
pub(crate) fn parse_error_detail(body: &str) -> String {
    let find_detail = |document: roxmltree::Document<'_>| {
        Some(
            document
                .descendants()
                .find(|node| node.tag_name().name() == "Detail")?
                .text()?
                .to_owned(),
        )
    };
    let detail = roxmltree::Document::parse(body).ok().and_then(find_detail);
    detail.unwrap_or_else(|| body.chars().take(300).collect())
}

/// The text of a `reqwest` error names only the request, so this appends its root cause.
pub(crate) fn convert_http_error(error: reqwest::Error) -> ClientError {
    match std::iter::successors(error.source(), |source| (*source).source()).last() {
        Some(cause) => ClientError::other(format_args!("{error}: {cause}")),
        None => ClientError::other(error),
    }
}
