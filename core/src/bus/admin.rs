//! The methods that inspect and operate on the broker.

use super::handle::Bus;
use crate::{
    admin::{Operator, Parked, ParkedMessage},
    claim_check::ClaimError,
    error::Error,
    message::Name,
    transport::QueueKind,
};

impl Bus {
    /// The messages that failed on `endpoint`.
    pub fn errors<'a>(&'a self, endpoint: &'a str) -> Parked<'a> {
        Parked::new(self.producer(), endpoint, QueueKind::Error)
    }

    /// The messages that no handler of `endpoint` accepted.
    pub fn skipped<'a>(&'a self, endpoint: &'a str) -> Parked<'a> {
        Parked::new(self.producer(), endpoint, QueueKind::Skipped)
    }

    /// The reports of the failures on `endpoint`.
    pub fn faults<'a>(&'a self, endpoint: &'a str) -> Parked<'a> {
        Parked::new(self.producer(), endpoint, QueueKind::Fault)
    }

    /// Counts the messages that wait for `endpoint`. Unsettled deliveries may be omitted.
    pub async fn waiting(&self, endpoint: &str) -> Result<u64, Error> {
        Ok(self.producer().broker.count_waiting(&Name::new(endpoint)?).await?)
    }

    /// Counts the messages for `endpoint` that are in a delay or a redelivery.
    pub async fn delayed(&self, endpoint: &str) -> Result<u64, Error> {
        Ok(self.producer().broker.count_delayed(&Name::new(endpoint)?).await?)
    }

    /// The operations on this bus's broker that need no handler.
    pub fn operator(&self) -> Operator<'_> {
        Operator::new(self.producer())
    }

    /// Returns a parked message with its real body. If the message is a
    /// [reference](ParkedMessage::claim_check), the body is read from the claim check and verified.
    pub async fn with_body(&self, parked: &ParkedMessage) -> Result<ParkedMessage, ClaimError> {
        let claim_check = &self.producer().claim_check;
        if !claim_check.is_reference(parked.envelope()) {
            return Ok(parked.clone());
        }
        claim_check.download(parked.envelope()).await.map(ParkedMessage)
    }
}
