//! A fake payment provider, whose result depends on the card name.

pub struct Gateway;

#[derive(Debug, thiserror::Error)]
pub enum ChargeError {
    #[error("the card was declined")]
    Declined,
    #[error("the payment provider is not answering")]
    Unavailable,
}

impl Gateway {
    /// The card `declined` always fails, and `flaky` fails until the message is redelivered.
    pub async fn charge(&self, card: &str, redeliveries: u32) -> Result<(), ChargeError> {
        match card {
            "declined" => Err(ChargeError::Declined),
            "flaky" if redeliveries == 0 => Err(ChargeError::Unavailable),
            _ => Ok(()),
        }
    }
}
