//! Authorization: shared access signatures, and the bearer tokens that a test registers.

use std::collections::HashMap;
use std::ops::BitOr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::clock::{self, MAX_MILLIS, Millis, SECOND};
use crate::error::{Result, UNAUTHORIZED};

/// A set of rights. Combine them with `|`. The namespace has a key for each set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights(u8);

impl Rights {
    /// Send, schedule and cancel.
    pub const SEND: Self = Self(1);
    /// Receive, settle and peek.
    pub const LISTEN: Self = Self(2);
    /// Use the management API. As on Azure, this includes `SEND` and `LISTEN`.
    pub const MANAGE: Self = Self(7);
    pub(crate) const ANY: Self = Self(0);

    pub(crate) fn key_name(self) -> &'static str {
        match self {
            Self::SEND => "Send",
            Self::LISTEN => "Listen",
            Self::MANAGE => "RootManageSharedAccessKey",
            _ => "SendListen",
        }
    }

    /// The root key is the emulator's. The others look like Azure's, which end in `=`.
    pub(crate) fn key(self) -> String {
        match self {
            Self::MANAGE => "SAS_KEY_VALUE".to_owned(),
            _ => BASE64_STANDARD.encode(Sha256::digest(self.key_name())),
        }
    }

    fn from_key_name(name: &str) -> Option<Self> {
        let keys = [Self::SEND, Self::LISTEN, Self::SEND | Self::LISTEN, Self::MANAGE];
        keys.into_iter().find(|rights| rights.key_name() == name)
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The rights and the expiry of a valid token.
#[derive(Clone, Copy)]
pub struct Claim {
    rights: Rights,
    expires_at: Millis,
}

impl Claim {
    pub fn new(rights: Rights, expires_at: Millis) -> Self {
        Self { rights, expires_at }
    }

    pub fn require(self, required: Rights) -> Result<()> {
        if self.expires_at <= clock::now() {
            return Err(UNAUTHORIZED.error("ExpiredToken: The token is expired."));
        }
        if self.rights | required != self.rights {
            let name = if required == Rights::MANAGE { "Manage" } else { required.key_name() };
            return Err(UNAUTHORIZED.error(format!(
                "Unauthorized access. '{name}' claim(s) are required to perform this operation."
            )));
        }
        Ok(())
    }
}

/// The claims of one connection, by the audience path of each token.
#[derive(Default)]
pub struct Claims(HashMap<String, Claim>);

impl Claims {
    pub fn put(&mut self, path: String, claim: Claim) {
        self.0.insert(path, claim);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn require(&self, path: &str, required: Rights) -> Result<()> {
        let mut last_error = None;
        for claim in scopes(path).filter_map(|scope| self.0.get(scope)) {
            match claim.require(required) {
                Ok(()) => return Ok(()),
                error => last_error = Some(error),
            }
        }
        last_error.unwrap_or_else(|| {
            Err(UNAUTHORIZED.error(format!("Unauthorized access. No token covers '{path}'.")))
        })
    }
}

/// Yields the namespace (an empty path), each parent of `path`, and `path`.
fn scopes(path: &str) -> impl Iterator<Item = &str> {
    let parents = path.match_indices('/').map(|(index, _)| &path[..index]);
    std::iter::once("").chain(parents).chain([path])
}

/// Returns the lowercase path of a URL or of a bare address.
pub fn normalize_path(address: &str) -> String {
    let path = match address.split_once("://") {
        Some((_, rest)) => rest.split_once('/').map_or("", |(_, path)| path),
        None => address,
    };
    path.trim_matches('/').to_ascii_lowercase()
}

/// Returns the path of a URL in this namespace. Ignores the scheme and port, so that a proxy's URL
/// is valid.
fn parse_resource_path(url: &str) -> Result<String> {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let host = rest.split([':', '/']).next().unwrap_or_default();
    let is_local = host == "127.0.0.1" || host.eq_ignore_ascii_case("localhost");
    UNAUTHORIZED.ensure(is_local, "InvalidAudience: The audience is not in this namespace.")?;
    Ok(normalize_path(rest.split_once('/').map_or("", |(_, path)| path)))
}

#[derive(Default)]
pub struct Authority {
    pub bearer_claims: HashMap<String, Claim>,
    pub max_token_lifetime: Option<Millis>,
}

impl Authority {
    /// Verifies `token` for the URL `audience`. Returns the URL's path and the claim for it.
    pub fn verify(&self, token: &str, audience: &str) -> Result<(String, Claim)> {
        let path = parse_resource_path(audience)?;
        let mut claim = match token.strip_prefix("SharedAccessSignature ") {
            Some(fields) => verify_signature(fields, &path)?,
            None => *self.bearer_claims.get(token).ok_or_else(|| {
                UNAUTHORIZED.error("InvalidSignature: The token has an invalid signature.")
            })?,
        };
        claim.require(Rights::ANY)?;
        claim.expires_at =
            claim.expires_at.min(clock::now() + self.max_token_lifetime.unwrap_or(MAX_MILLIS));
        Ok((path, claim))
    }
}

/// Verifies a SASL PLAIN response, whose user and password are a key's name and value.
pub fn verify_plain(response: &[u8]) -> Option<Claim> {
    let mut parts = str::from_utf8(response).ok()?.split('\0').skip(1);
    let rights = Rights::from_key_name(parts.next()?)?;
    (parts.next()? == rights.key()).then_some(Claim::new(rights, MAX_MILLIS))
}

fn verify_signature(fields: &str, path: &str) -> Result<Claim> {
    let malformed = || UNAUTHORIZED.error("MalformedToken: The token lacks sr, sig, se or skn.");
    let raw = |name| fields.split('&').find_map(|field| field.strip_prefix(name));
    let decoded = |name| {
        let mut pairs = form_urlencoded::parse(fields.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value).ok_or_else(malformed)
    };
    let (signed, expiry) = raw("sr=").zip(raw("se=")).ok_or_else(malformed)?;
    let expires_at: Millis = expiry.parse().map_err(|_| malformed())?;
    let signature = BASE64_STANDARD.decode(&*decoded("sig")?).unwrap_or_default();

    let rights = Rights::from_key_name(&decoded("skn")?).filter(|rights| {
        Hmac::<Sha256>::new_from_slice(rights.key().as_bytes()).is_ok_and(|mac| {
            mac.chain_update(format!("{signed}\n{expiry}")).verify_slice(&signature).is_ok()
        })
    });
    let rights = rights.ok_or_else(|| {
        UNAUTHORIZED.error("InvalidSignature: The token has an invalid signature.")
    })?;
    let scope = parse_resource_path(&decoded("sr")?)?;
    let covered = scopes(path).any(|parent| parent == scope);
    UNAUTHORIZED.ensure(covered, "InvalidAudience: The token is for another resource.")?;
    Ok(Claim::new(rights, expires_at.saturating_mul(SECOND)))
}
