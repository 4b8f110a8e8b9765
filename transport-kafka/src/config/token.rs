//! Tokens for SASL OAUTHBEARER.

use std::{fmt, sync::Arc, time::SystemTime};

/// A bearer token for SASL OAUTHBEARER.
#[derive(Clone)]
pub struct Token {
    /// The token itself.
    pub value: String,
    /// The name of the Kafka principal that the token authenticates.
    pub principal: String,
    /// The expiry time. A new token is fetched before then.
    pub expires: SystemTime,
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("expires", &self.expires).finish_non_exhaustive()
    }
}

pub(crate) type TokenProvider = Arc<dyn Fn() -> Result<Token, String> + Send + Sync>;
