//! The outbox of a [`MemoryStore`].

use std::time::Duration;

use async_trait::async_trait;
use tokio::{sync::Notify, time::Instant};

use super::{
    store::MemoryStore,
    tables::{Row, Table},
};
use crate::{
    error::StoreError,
    store::outbox::{
        DeadRow, DueRow, NewRow, OutboxBacklog, OutboxStatus, OutboxStore, ReadLimit, RowFailure,
        RowId,
    },
};

fn apply_read_limit<'a>(
    limit: ReadLimit,
    rows: impl Iterator<Item = (RowId, &'a Row)>,
) -> impl Iterator<Item = (RowId, &'a Row)> {
    let mut bytes = 0;
    rows.take(limit.rows as usize).take_while(move |(_, row)| {
        let previous_bytes = bytes;
        bytes += row.record.size();
        previous_bytes < limit.bytes
    })
}

impl MemoryStore {
    fn with_table<T>(
        &self,
        bus: &str,
        operation: impl FnOnce(&mut Table, Instant) -> T,
    ) -> Result<T, StoreError> {
        Ok(operation(
            self.lock_if_available()?.outboxes.entry(bus.to_owned()).or_default(),
            Instant::now(),
        ))
    }
}

#[async_trait]
impl OutboxStore for MemoryStore {
    async fn list_buses(&self) -> Result<Vec<String>, StoreError> {
        let tables = self.lock_if_available()?;
        let used = tables.outboxes.iter().filter(|(_, table)| {
            table.unsent.len() + table.sent.len() > 0 || table.broker.is_some()
        });
        Ok(used.map(|(bus, _)| bus.clone()).collect())
    }

    async fn insert_row(&self, bus: &str, row: NewRow) -> Result<(), StoreError> {
        self.lock_if_available()?.insert_row(bus.to_owned(), row);
        self.commits.send_replace(());
        Ok(())
    }

    async fn cancel_row(&self, bus: &str, ticket: i64) -> Result<(), StoreError> {
        self.with_table(bus, |table, _| {
            table.unsent.retain(|_, row| row.ticket != Some(ticket) || row.failure.is_some());
        })
    }

    async fn watch_commits(&self, _: &str, wake: &Notify) -> StoreError {
        let mut commits = self.commits.subscribe();
        loop {
            wake.notify_one();
            // `self` owns the sender, so this cannot fail.
            let _ = commits.changed().await;
        }
    }

    async fn acquire_relay_lease(
        &self,
        bus: &str,
        owner: i64,
        duration: Duration,
    ) -> Result<bool, StoreError> {
        self.with_table(bus, |table, now| {
            let is_available = table.lease.is_none_or(|(current_owner, expires_at)| {
                current_owner == owner || expires_at <= now
            });
            table.lease = if is_available { Some((owner, now + duration)) } else { table.lease };
            is_available
        })
    }

    async fn release_relay_lease(&self, bus: &str, owner: i64) -> Result<(), StoreError> {
        self.with_table(bus, |table, _| {
            table.lease.take_if(|(current_owner, _)| *current_owner == owner)
        })
        .map(drop)
    }

    async fn fetch_next_due_delay(
        &self,
        bus: &str,
        except: &[RowId],
    ) -> Result<Option<Duration>, StoreError> {
        self.with_table(bus, |table, now| {
            let waits = || table.list_sendable_rows(except).map(|(_, _, due)| due - now);
            waits().find(Duration::is_zero).or_else(|| waits().min())
        })
    }

    async fn fetch_due_rows(
        &self,
        bus: &str,
        except: &[RowId],
        limit: ReadLimit,
    ) -> Result<Vec<DueRow>, StoreError> {
        let convert_row = |(id, row): (RowId, &Row)| DueRow {
            id,
            record: row.record.clone(),
            attempts: row.failure.as_ref().map_or(0, |failure| failure.attempts),
            pending_handlers: row
                .failure
                .as_ref()
                .and_then(|failure| failure.pending_handlers.clone()),
            is_ordered: row.ordering_key().is_some(),
        };
        self.with_table(bus, |table, now| {
            let ready = table.list_sendable_rows(except).filter(|(_, _, due)| *due <= now);
            apply_read_limit(limit, ready.map(|(id, row, _)| (id, row))).map(convert_row).collect()
        })
    }

    async fn record_results(
        &self,
        bus: &str,
        owner: i64,
        sent: &[RowId],
        failures: &[RowFailure],
    ) -> Result<(), StoreError> {
        self.with_table(bus, |table, now| {
            for &id in sent {
                if table.remove(id) {
                    table.sent.push_back(now);
                }
            }
            let holds_lease = table.lease.is_some_and(|(current_owner, _)| current_owner == owner);
            for failure in failures.iter().filter(|_| holds_lease) {
                let Some(row) = table.unsent.get_mut(&failure.id) else { continue };
                (row.due, row.failure) =
                    (failure.retry_in.map(|wait| now + wait), Some(failure.clone()));
                table.failed.extend(row.ordering_key().cloned().map(|key| (key, failure.id)));
            }
        })
    }

    async fn purge_sent(&self, bus: &str, age: Duration, limit: u32) -> Result<u64, StoreError> {
        self.with_table(bus, |table, now| {
            let expired = table.sent.partition_point(|sent| now - *sent >= age);
            table.sent.drain(..expired.min(limit as usize)).count() as u64
        })
    }

    async fn fetch_status(&self, bus: &str) -> Result<OutboxStatus, StoreError> {
        self.with_table(bus, |table, now| {
            let mut status = OutboxStatus { sent: table.sent.len() as u64, ..Default::default() };
            for (&id, row) in &table.unsent {
                *match row.due {
                    None => &mut status.dead,
                    _ if row.first_due > now => &mut status.scheduled,
                    _ if table.is_blocked(id, row) => &mut status.blocked,
                    _ => &mut status.waiting,
                } += 1;
            }
            status
        })
    }

    async fn fetch_oldest_age(&self, bus: &str) -> Result<Option<Duration>, StoreError> {
        self.with_table(bus, |table, now| {
            table.unsent.values().find_map(|row| now.checked_duration_since(row.first_due))
        })
    }

    async fn fetch_dead_rows(
        &self,
        bus: &str,
        after: i64,
        limit: ReadLimit,
    ) -> Result<Vec<DeadRow>, StoreError> {
        self.with_table(bus, |table, now| {
            let convert_row = |(id, row): (RowId, &Row)| {
                let RowFailure { attempts, error, .. } = row.failure.clone()?;
                let (record, age) = (row.record.clone(), now - row.first_due);
                Some(DeadRow { number: id, record, attempts, error, age })
            };
            let later = table
                .unsent
                .range(RowId { sequence: after.saturating_add(1), fingerprint: i64::MIN }..);
            let dead = later.filter(|(_, row)| row.due.is_none());
            apply_read_limit(limit, dead.map(|(&id, row)| (id, row)))
                .filter_map(convert_row)
                .collect()
        })
    }

    async fn retry_dead_rows(&self, bus: &str, ids: &[RowId]) -> Result<u64, StoreError> {
        let retried_count = self.with_table(bus, |table, now| {
            let retry_row = |&id: &RowId| {
                let row = table.find_dead_row(id)?;
                row.due = Some(now);
                row.failure.as_mut().map(|failure| failure.attempts = 0)
            };
            ids.iter().filter_map(retry_row).count()
        })?;
        self.commits.send_replace(());
        Ok(retried_count as u64)
    }

    async fn discard_dead_rows(&self, bus: &str, ids: &[RowId]) -> Result<u64, StoreError> {
        let removed_count = self.with_table(bus, |table, _| {
            ids.iter().filter(|&&id| table.find_dead_row(id).is_some() && table.remove(id)).count()
        })?;
        self.commits.send_replace(());
        Ok(removed_count as u64)
    }

    async fn inspect_backlog(&self, bus: &str) -> Result<OutboxBacklog, StoreError> {
        self.with_table(bus, |table, now| {
            let oldest = table.list_sendable_rows(&[]).min_by_key(|(_, _, due)| *due);
            OutboxBacklog {
                dead: table.summarize_rows(|row| row.due.is_none()),
                failed: table.summarize_rows(Row::awaits_retry),
                max_wait: oldest.and_then(|(_, row, due)| {
                    Some((now.checked_duration_since(due)?, row.record.destination.clone()))
                }),
                is_leased: table.lease.is_some_and(|(_, expires_at)| expires_at > now),
            }
        })
    }

    async fn fetch_broker(&self, bus: &str) -> Result<Option<String>, StoreError> {
        self.with_table(bus, |table, _| table.broker.clone())
    }

    async fn swap_broker(
        &self,
        bus: &str,
        expected: Option<&str>,
        broker: &str,
    ) -> Result<bool, StoreError> {
        self.with_table(bus, |table, _| {
            let is_expected = table.broker.as_deref() == expected;
            if is_expected {
                table.broker = Some(broker.to_owned());
            }
            is_expected
        })
    }

    async fn delete_broker(&self, bus: &str) -> Result<(), StoreError> {
        self.with_table(bus, |table, _| table.broker = None)
    }

    async fn fetch_scheduled_rows(&self, bus: &str) -> Result<Vec<NewRow>, StoreError> {
        self.with_table(bus, |table, now| {
            let scheduled =
                table.unsent.values().filter(|row| row.is_scheduled && row.failure.is_none());
            let to_new_row = |row: &Row| NewRow {
                record: row.record.clone(),
                delay: row.first_due - now,
                ticket: row.ticket,
            };
            scheduled.map(to_new_row).collect()
        })
    }

    async fn advance_due_times(&self, _: &str, _: Duration) -> Result<(), StoreError> {
        Ok(())
    }
}
