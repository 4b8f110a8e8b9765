use std::fmt;

use percent_encoding::percent_decode_str;

use crate::error::Error;

/// The parts of `scheme://user:password@host:port,host:port/path?query`.
///
/// A standard URL parser rejects the list of hosts, and a Base64 key with a `/` in it. No part is
/// percent-decoded, and a missing part is empty.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct BrokerUrl<'a> {
    /// The text before `://`, in its original letter case.
    pub scheme: &'a str,
    /// The text before the last `@`.
    pub user_info: &'a str,
    /// The comma-separated hosts, with their ports. See [`hosts`](Self::hosts).
    pub host_list: &'a str,
    /// The path, with its leading `/`.
    pub path: &'a str,
    /// The text after the first `?`, for [`Settings::parse`](super::Settings::parse).
    pub query: &'a str,
}

impl<'a> BrokerUrl<'a> {
    /// Splits `url`. Errors name `transport`, and never quote the URL.
    ///
    /// An `@` after a `?` is an error: the `?` may be in a password, whose parts would then be
    /// printed as a host and a setting.
    pub fn split(transport: &str, url: &'a str) -> Result<Self, Error> {
        let config_error = |cause: &str| Error::Config(format!("the {transport} URL {cause}"));
        let (scheme, rest) = (url.trim().split_once("://"))
            .ok_or_else(|| config_error("has no `://`; start it with its scheme"))?;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        if query.contains('@') {
            return Err(config_error(
                "has an `@` after the host; percent-encode that, and any `/`, `?` or `#` in the \
                 password",
            ));
        }
        let (user_info, location) = address.rsplit_once('@').unwrap_or(("", address));
        let (host_list, path) = location.split_at(location.find('/').unwrap_or(location.len()));
        Ok(Self { scheme, user_info, host_list, path, query })
    }

    /// Each `host` or `host:port`, without surrounding whitespace.
    pub fn hosts(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.host_list.split(',').map(str::trim)
    }

    /// The percent-decoded user and password, if the URL has a user.
    pub fn decode_credentials(&self) -> Option<(String, Option<String>)> {
        let mut parts = (self.user_info.splitn(2, ':'))
            .map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
        let user = parts.next().filter(|_| !self.user_info.is_empty())?;
        Some((user, parts.next()))
    }
}

/// Omits the user information and the query, which can contain secrets.
impl fmt::Debug for BrokerUrl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerUrl").field("host_list", &self.host_list).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_splits_into_credentials_hosts_path_and_query() {
        let url = BrokerUrl::split("test", " amqp://a%20b:p/w@x:1@h1:1, h2/vhost?k=v ").unwrap();
        assert_eq!((url.scheme, url.path, url.query), ("amqp", "/vhost", "k=v"));
        assert_eq!(url.hosts().collect::<Vec<_>>(), ["h1:1", "h2"]);
        assert_eq!(url.decode_credentials(), Some(("a b".into(), Some("p/w@x:1".into()))));
    }

    #[test]
    fn credentials_and_the_password_are_optional() {
        let decode = |url| BrokerUrl::split("test", url).unwrap().decode_credentials();
        assert_eq!(decode("kafka://host"), None);
        assert_eq!(decode("kafka://user@host"), Some(("user".into(), None)));
    }

    #[test]
    fn a_question_mark_in_a_password_is_rejected_without_quoting_the_password() {
        let error = BrokerUrl::split("test", "kafka://user:se?cret@host").unwrap_err().to_string();
        assert!(error.contains("percent-encode") && !error.contains("cret"), "{error}");
    }
}
