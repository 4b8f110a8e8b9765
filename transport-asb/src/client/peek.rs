//! Reads an entity without locking anything or counting a delivery.

use std::collections::VecDeque;

use super::entity::Entity;
use crate::{
    error::{Cause, ClientError},
    mapping::{PeekedMessage, decode_peeked_message},
};

/// The service returns at most 250 messages per peek, and fewer if they are large.
const PAGE_SIZE: i32 = 250;

/// Reads the messages that an entity had when this reader was opened, in order of sequence number.
pub(crate) struct PageReader {
    pub(crate) entity: Entity,
    next_sequence: i64,
    last_sequence: i64,
}

impl PageReader {
    pub(crate) async fn open(entity: Entity) -> Result<Self, ClientError> {
        let Some(first) = find_first_sequence(&entity, 0).await? else {
            return Ok(Self { entity, next_sequence: 0, last_sequence: -1 });
        };
        // No operation returns the last sequence number, so this finds it by exponential and then
        // binary search.
        let (mut last_sequence, mut upper_bound, mut stride) = (first, i64::MAX, 1_i64);
        while upper_bound - last_sequence > 1 {
            let probe = last_sequence + stride.min((upper_bound - last_sequence) / 2);
            match find_first_sequence(&entity, probe).await? {
                Some(sequence) => last_sequence = sequence.clamp(probe, upper_bound - 1),
                None => upper_bound = probe,
            }
            stride = stride.saturating_mul(4);
        }
        // The top 16 bits identify a partition, and a peek returns messages from whichever
        // partition responds first.
        if last_sequence >> 48 != 0 {
            let text = "the entity is partitioned, so a peek would miss messages; use an unpartitioned entity";
            return Err(ClientError::new(Cause::Invalid, text));
        }
        Ok(Self { entity, next_sequence: first, last_sequence })
    }

    /// Returns the next page, which is empty only at the end.
    pub(crate) async fn next(&mut self) -> Result<VecDeque<PeekedMessage>, ClientError> {
        if self.next_sequence > self.last_sequence {
            return Ok(VecDeque::new());
        }
        let encoded = self.entity.peek(self.next_sequence, PAGE_SIZE).await?;
        let mut page: VecDeque<_> = encoded.into_iter().map(decode_peeked_message).collect();
        page.retain(|message| {
            (self.next_sequence..=self.last_sequence).contains(&message.broker_properties.sequence)
        });
        self.next_sequence = page
            .iter()
            .map(|message| message.broker_properties.sequence)
            .max()
            .unwrap_or(self.last_sequence)
            + 1;
        Ok(page)
    }
}

/// Counts the messages of `entity` that are scheduled, or with `scheduled` false those that are not.
pub(crate) async fn count_by_peeking(entity: Entity, scheduled: bool) -> Result<u64, ClientError> {
    let (mut pages, mut count) = (PageReader::open(entity).await?, 0);
    loop {
        let page = pages.next().await?;
        if page.is_empty() {
            return Ok(count);
        }
        count += page
            .iter()
            .filter(|message| message.broker_properties.is_scheduled == scheduled)
            .count() as u64;
    }
}

pub(crate) async fn find_first_sequence(
    entity: &Entity,
    from_sequence: i64,
) -> Result<Option<i64>, ClientError> {
    let first = entity.peek(from_sequence, 1).await?.into_iter().next();
    Ok(first.map(|bytes| decode_peeked_message(bytes).broker_properties.sequence.max(0)))
}
