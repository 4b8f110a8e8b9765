//! The statements on `surebus_inbox`. Keys are bound as one JSON array, so that a statement's text
//! does not depend on their number.

use std::{collections::HashMap, time::Duration};

use serde_json::json;
use surebus_core::store::{InboxKey, Lease, LeaseOutcome, StoreError};

use crate::{
    dialect::Dialect,
    driver::{Param, duration_from_millis},
    row_reader::RowReader,
    session::Session,
};

/// The retry delay for a key that another transaction has locked, since the end of that transaction
/// is unknown.
const LOCKED_KEY_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) const KEY_COLUMNS: &str = "endpoint, handler, message_id";
/// The key and the owner in an element of the JSON array.
pub(super) const ELEMENT_FIELDS: &str =
    "value->>0, value->>1, value->>2, CAST(value->>3 AS BIGINT)";
/// A condition that a row has the key of an element of the JSON array.
pub(super) const KEY_MATCHES: &str =
    "endpoint = value->>0 AND handler = value->>1 AND message_id = value->>2";

/// A key and the owner of its lease. An entry without an owner records that the work is done.
pub(super) type Entry<'a> = (&'a InboxKey, Option<i64>);

pub(super) fn lease_entries(leases: &[Lease]) -> Vec<Entry<'_>> {
    leases.iter().map(|lease| (&lease.key, Some(lease.owner))).collect()
}

pub(super) fn done_entries(keys: &[InboxKey]) -> Vec<Entry<'_>> {
    keys.iter().map(|key| (key, None)).collect()
}

pub(super) fn encode_entries(entries: &[Entry<'_>]) -> String {
    let encode_entry =
        |(key, owner): &Entry<'_>| json!([key.endpoint, key.handler, key.message_id, owner]);
    entries.iter().map(encode_entry).collect::<serde_json::Value>().to_string()
}

/// Inserts or updates a record for each element that meets `condition`. It expires in `$2`
/// milliseconds.
pub(super) fn upsert_sql<DB: Dialect>(condition: &str) -> String {
    let (now, elements) = (DB::NOW, DB::JSON_ELEMENTS);
    format!(
        "INSERT INTO surebus_inbox ({KEY_COLUMNS}, owner, expires) \
         SELECT {ELEMENT_FIELDS}, {now} + $2 FROM {elements} WHERE {condition} \
         ON CONFLICT ({KEY_COLUMNS}) \
         DO UPDATE SET owner = excluded.owner, expires = excluded.expires"
    )
}

/// Writes each entry whose key is neither done nor leased to another owner, and returns the
/// outcomes in order. `idle_timeout` is set if `session` is in a handler's transaction.
pub(super) async fn acquire_keys<DB: Dialect>(
    session: &mut Session<DB>,
    entries: &[Entry<'_>],
    duration: Duration,
    idle_timeout: Option<Duration>,
) -> Result<Vec<LeaseOutcome>, StoreError> {
    let (now, elements) = (DB::NOW, encode_entries(entries));
    let upsert = upsert_sql::<DB>(if idle_timeout.is_some() { DB::TRY_LOCK_KEY } else { "true" });
    let acquire = format!(
        "{upsert} WHERE surebus_inbox.owner = excluded.owner \
         OR (surebus_inbox.owner IS NOT NULL AND surebus_inbox.expires <= {now}) \
         RETURNING {KEY_COLUMNS}"
    );
    let mut params: Vec<Param<'_>> = vec![elements.as_str().into(), duration.into()];
    params.extend(idle_timeout.map(Param::from));
    let acquired_keys = session.fetch(acquire, &params, read_key).await?;
    if acquired_keys.len() == entries.len() {
        return Ok(vec![LeaseOutcome::Acquired; acquired_keys.len()]);
    }

    let select = format!(
        "SELECT {KEY_COLUMNS}, owner, expires - {now} FROM {} JOIN surebus_inbox ON {KEY_MATCHES}",
        DB::JSON_ELEMENTS
    );
    let existing_records = session.fetch(select, &params[..1], |row| {
        let (key, owner, remaining) =
            (read_key(row)?, row.read_optional_i64()?, duration_from_millis(row.read_i64()?));
        Ok((key, owner.map_or(LeaseOutcome::Done, |_| LeaseOutcome::Busy(remaining))))
    });
    let mut outcomes: HashMap<_, _> = existing_records.await?.into_iter().collect();
    outcomes.extend(acquired_keys.into_iter().map(|key| (key, LeaseOutcome::Acquired)));
    let find_outcome = |(key, _): &Entry<'_>| {
        *outcomes.get(key).unwrap_or(&LeaseOutcome::Busy(LOCKED_KEY_RETRY_DELAY))
    };
    Ok(entries.iter().map(find_outcome).collect())
}

fn read_key<DB: Dialect>(row: &mut RowReader<'_, DB>) -> sqlx::Result<InboxKey> {
    Ok(InboxKey {
        endpoint: row.read_text()?,
        handler: row.read_text()?,
        message_id: row.read_text()?.into(),
    })
}
