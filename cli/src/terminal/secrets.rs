//! Redacts credentials. The library never prints its URL, but an error can quote a URL that was
//! passed as another argument.

use std::{cmp::Reverse, sync::LazyLock};

static SECRETS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut secrets = Vec::new();
    for argument in std::env::args_os() {
        let argument = argument.to_string_lossy();
        let option = argument.split_once('=').filter(|_| argument.starts_with('-'));
        let value = option.map_or(&*argument, |(_, value)| value);
        if value.contains("://") || value.to_ascii_lowercase().contains("sharedaccess") {
            let quoted = format!("{value:?}");
            secrets.extend([value.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
        }
    }
    secrets.sort_by_key(|secret| Reverse(secret.len()));
    secrets
});

/// Replaces every command-line argument in `text` that may contain a credential.
pub(crate) fn redact(text: &str) -> String {
    SECRETS.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "<a URL>"))
}
