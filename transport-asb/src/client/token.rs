//! Tokens, from a shared access key or from Microsoft Entra ID.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use azure_core::credentials::TokenCredential;
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use surebus_core::transport::TransportError;
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

use crate::config::Credential;

const SCOPE: &str = "https://servicebus.azure.net/.default";
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(60 * 60);
const ENTRA_TOKEN_TIMEOUT: Duration = Duration::from_secs(20);

/// The token of an entity is renewed until the last clone of its guard is dropped.
pub(crate) type TokenGuard = Arc<DropGuard>;

pub(crate) struct Token {
    pub(crate) text: String,
    pub(crate) is_jwt: bool,
    pub(crate) expires_at: SystemTime,
}

impl Credential {
    /// Returns a token for the resource at `uri`.
    pub(crate) async fn get_token(&self, uri: &str) -> Result<Token, TransportError> {
        let expires_at = SystemTime::now() + SIGNATURE_LIFETIME;
        let text = match self {
            Self::Key { name, key } => create_signature(uri, name, key, expires_at)?,
            Self::Signature(signature) => signature.clone(),
            Self::Entra(credential) => return fetch_entra_token(&**credential).await,
        };
        Ok(Token { text, is_jwt: false, expires_at })
    }
}

impl Token {
    /// The value of an HTTP authorization header.
    pub(crate) fn into_authorization_header(self) -> String {
        if self.is_jwt { format!("Bearer {}", self.text) } else { self.text }
    }
}

/// `credential` caches its tokens. Its errors do not say whether they are permanent, so all are
/// `Unavailable`.
async fn fetch_entra_token(credential: &dyn TokenCredential) -> Result<Token, TransportError> {
    let map_error = |cause: &dyn std::fmt::Display| {
        TransportError::unavailable(format!("the Entra ID credential gave no token: {cause}"))
    };
    let issued = timeout(ENTRA_TOKEN_TIMEOUT, credential.get_token(&[SCOPE], None)).await;
    let issued = issued.map_err(|error| map_error(&error))?.map_err(|error| map_error(&error))?;
    let text = issued.token.secret().to_owned();
    Ok(Token { text, is_jwt: true, expires_at: issued.expires_on.into() })
}

fn create_signature(
    uri: &str,
    name: &str,
    key: &str,
    expires_at: SystemTime,
) -> Result<String, TransportError> {
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    let expiry = expires_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let (uri, name) = (encode(uri), encode(name));
    // The HMAC key is the text of `key`, which is not Base64-decoded.
    let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes())
        .map_err(|_| TransportError::refused("`shared_access_key` is not a valid HMAC key"))?;
    let digest = mac.chain_update(format!("{uri}\n{expiry}")).finalize().into_bytes();
    let signature = encode(&BASE64_STANDARD.encode(digest));
    Ok(format!("SharedAccessSignature sr={uri}&sig={signature}&se={expiry}&skn={name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_equals_that_of_microsofts_python_sdk() {
        let expires_at = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        assert_eq!(
            create_signature(
                "sb://shop.servicebus.windows.net/billing",
                "root",
                "a+b/c=",
                expires_at
            )
            .unwrap(),
            "SharedAccessSignature sr=sb%3A%2F%2Fshop.servicebus.windows.net%2Fbilling&sig=%2BZHKME5MdsZDDun4pgW9cIFx%2F%2BTVl7H4Ejavp1zrXw0%3D&se=1800000000&skn=root"
        );
    }
}
