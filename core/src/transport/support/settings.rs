use std::{collections::BTreeMap, fmt, ops::RangeInclusive, str::FromStr, time::Duration};

use crate::{error::Error, policy::MAX_DELAY};

/// The settings in a URL's query. A transport takes the ones that it knows, and any other is an error.
///
/// Errors never quote a value, which could be a secret.
pub struct Settings {
    transport: &'static str,
    values: BTreeMap<String, String>,
    known_names: Vec<&'static str>,
}

/// The paths of the PEM files that a URL names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Certificates {
    /// The trusted root certificates.
    pub ca: Option<String>,
    /// The client certificate and its private key.
    pub identity: Option<(String, String)>,
}

impl Settings {
    /// Parses `query`, the part of a URL after `?`. Names are case-insensitive.
    pub fn parse(transport: &'static str, query: &str) -> Result<Self, Error> {
        let mut values = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            if values.insert(name.to_ascii_lowercase(), value.into_owned()).is_some() {
                return Err(Error::Config(format!(
                    "the {transport} URL sets {name:?} twice; keep one"
                )));
            }
        }
        Ok(Self { transport, values, known_names: Vec::new() })
    }

    /// Takes the setting `name` and converts it with `parse`. If that returns `None`, the error says
    /// that the value must be `expected`.
    pub fn take_with<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.known_names.push(name);
        let transport = self.transport;
        let config_error =
            || Error::Config(format!("`{name}` in the {transport} URL must be {expected}"));
        self.values.remove(name).map(|value| parse(&value).ok_or_else(config_error)).transpose()
    }

    /// Takes an integer within `range`.
    pub fn take_number<T>(
        &mut self,
        name: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Error>
    where
        T: FromStr + PartialOrd + fmt::Display,
    {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.take_with(name, &expected, |text| {
            text.parse().ok().filter(|number| range.contains(number))
        })
    }

    /// Takes a duration of up to a year, such as `30s`. A number with no unit is in seconds.
    pub fn take_duration(&mut self, name: &'static str) -> Result<Option<Duration>, Error> {
        self.take_with(name, "a duration above zero, such as `30s` or `5m`", |text| {
            let seconds = text.parse().ok().map(Duration::from_secs);
            let duration = seconds.or_else(|| humantime::parse_duration(text).ok())?;
            (!duration.is_zero() && duration <= MAX_DELAY).then_some(duration)
        })
    }

    /// Takes a non-empty string.
    pub fn take_text(&mut self, name: &'static str) -> Result<Option<String>, Error> {
        self.take_with(name, "given a value", |text| (!text.is_empty()).then(|| text.to_owned()))
    }

    /// Takes `cacertfile`, `certfile` and `keyfile`, and checks that each file can be opened. Unless
    /// `is_secure`, any of them is an error that suggests `tls_scheme`.
    pub fn take_certificates(
        &mut self,
        is_secure: bool,
        tls_scheme: &str,
    ) -> Result<Certificates, Error> {
        let ca = self.take_text("cacertfile")?;
        let (certificate, key) = (self.take_text("certfile")?, self.take_text("keyfile")?);
        let fail = |cause: &str| Err(Error::Config(format!("the {} URL {cause}", self.transport)));
        if certificate.is_some() != key.is_some() {
            return fail("needs both `certfile` and `keyfile` for a client certificate");
        }
        for path in [&ca, &certificate, &key].into_iter().flatten() {
            if !is_secure {
                return fail(&format!("names certificates, but has no TLS; use {tls_scheme}://"));
            }
            if let Err(error) = std::fs::File::open(path) {
                return fail(&format!("names the file {path:?}, which cannot be read: {error}"));
            }
        }
        Ok(Certificates { ca, identity: certificate.zip(key) })
    }

    /// Takes every setting whose name satisfies `predicate`, to pass to a client library.
    pub fn take_all(&mut self, predicate: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
        self.values.extract_if(.., |name, _| predicate(name)).collect()
    }

    /// Fails if any setting was not taken.
    pub fn finish(self) -> Result<(), Error> {
        let Some(unknown) = self.values.keys().next() else { return Ok(()) };
        let (transport, known) = (self.transport, self.known_names.join(", "));
        Err(Error::Config(format!(
            "the {transport} URL has the unknown setting {unknown:?}; the settings are: {known}"
        )))
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.values.keys()).finish()
    }
}
