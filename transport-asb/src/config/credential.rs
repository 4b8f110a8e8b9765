//! The credential that authenticates to the namespace.

use std::sync::Arc;

use azure_core::credentials::TokenCredential;
use surebus_core::{Error, transport::Settings};

use crate::error::config_error;

pub(crate) enum Credential {
    Key {
        name: String,
        key: String,
    },
    /// A pre-signed token, which cannot be renewed.
    Signature(String),
    Entra(Arc<dyn TokenCredential>),
}

impl Credential {
    pub(crate) fn take_from_settings(settings: &mut Settings) -> Result<Option<Self>, Error> {
        let name = settings.take_text("shared_access_key_name")?;
        let key = settings.take_text("shared_access_key")?;
        match (name, key, settings.take_text("shared_access_signature")?) {
            (None, None, signature) => Ok(signature.map(Self::Signature)),
            (Some(name), Some(key), None) => Ok(Some(Self::Key { name, key })),
            (_, _, None) => {
                Err(config_error("needs both `SharedAccessKeyName` and `SharedAccessKey`"))
            }
            _ => Err(config_error("may have a key or a `SharedAccessSignature`, but not both")),
        }
    }
}
