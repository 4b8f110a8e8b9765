//! Deletes parked messages in batches, each after the caller has saved it.

use super::{message::ParkedMessage, scan::FilteredScan};
use crate::error::Error;

/// The limits of the batch that is passed to one call of `keep`.
const MAX_BATCH_MESSAGES: usize = 1024;
const MAX_BATCH_BYTES: usize = 16 << 20;

pub(super) async fn purge_in_batches<E: From<Error>>(
    scan: &mut FilteredScan<'_>,
    mut keep: impl AsyncFnMut(&[ParkedMessage]) -> Result<(), E>,
) -> Result<(), E> {
    loop {
        let (mut messages, mut deliveries, mut bytes) = (Vec::new(), Vec::new(), 0);
        while messages.len() < MAX_BATCH_MESSAGES
            && bytes < MAX_BATCH_BYTES
            && let Some((message, delivery)) = scan.next().await.map_err(Error::from)?
        {
            bytes += message.body().len() + message.envelope().headers_size();
            messages.push(message);
            deliveries.push(delivery);
        }
        if messages.is_empty() {
            return Ok(());
        }
        keep(&messages).await?;
        deliveries
            .into_iter()
            .try_for_each(|delivery| scan.remove(delivery))
            .map_err(Error::from)?;
    }
}
