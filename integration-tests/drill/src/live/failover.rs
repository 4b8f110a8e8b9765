//! A database failover that loses the latest commits, so that the new primary reissues row numbers.
//!
//! The steps force the harmful order: a relay's update of its sent rows fails with the old primary,
//! and is retried after the new primary has given the same numbers to other rows.

use std::time::{Duration, Instant};

use super::{drill_run::DrillRun, worker::Role};
use crate::{
    Error, Event,
    event_log::EventLog,
    servers::{Standby, ZONE_COUNT},
};

const SECOND: Duration = Duration::from_secs(1);
const NO_STANDBY: &str = "the failover has no standby; `start_standby` must run first";

impl DrillRun {
    pub(super) fn start_standby(&mut self) -> Result<(), Error> {
        self.standby = Some(Standby::start(&self.database)?);
        Ok(())
    }

    /// Also adds a trigger that blocks updates of the rows that will be lost. The trigger is not
    /// replicated.
    pub(super) fn stop_replication(&mut self) -> Result<(), Error> {
        let standby = self.standby.as_ref().ok_or(NO_STANDBY)?;
        // A producer's transaction on a silenced connection stays open, and would block the trigger.
        self.database.run_query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE state LIKE 'idle in transaction%' AND state_change < now() - interval '5 s'",
        )?;
        let last_number = standby.stop_replication(&self.database)?;
        self.database.run_query(&format!(
            "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql \
             AS 'BEGIN PERFORM pg_sleep(3600); RETURN NEW; END'; \
             CREATE TRIGGER hang BEFORE UPDATE ON surebus_outbox FOR EACH ROW \
             WHEN (OLD.number > {last_number}) EXECUTE FUNCTION hang()"
        ))?;
        Ok(())
    }

    /// Replaces the primary, and raises the send limit to `end_number` while the relays are
    /// stopped.
    pub(super) fn fail_over(&mut self, end_number: u64) -> Result<(), Error> {
        let first_zone = self.find_hanging_relay()?.unwrap_or(0);
        let relays = [first_zone, (first_zone + 1) % ZONE_COUNT]
            .map(|zone| self.find_worker(Role::Relay, zone));
        for index in relays {
            self.workers[index].send_signal("STOP")?;
        }
        let lost = self.standby.take().ok_or(NO_STANDBY)?.replace_primary(&self.database)?;
        lost.messages.iter().for_each(|number| self.event_log.record(Event::CommitLost(*number)));
        self.database.proxies.iter().for_each(|proxy| proxy.refuse_connections(false));

        self.raise_send_limit(end_number, SECOND);
        self.wait_until(10 * SECOND, |run| {
            (0..end_number).all(|number| run.checker.is_accepted(number))
        })?;
        let reissued_count: u64 = self
            .database
            .run_query(&format!(
                "SELECT count(*) FROM surebus_outbox WHERE number = ANY (ARRAY{:?}::bigint[])",
                lost.row_numbers
            ))?
            .trim()
            .parse()?;
        self.counters.reissued_rows += reissued_count;
        println!(
            "    the failover lost commits of {} messages, and reissued {reissued_count} row numbers",
            lost.messages.len()
        );
        // The other relay would send the new rows before the retried update could mark them.
        self.workers[relays[0]].send_signal("CONT")?;
        self.sleep_and_monitor(2 * SECOND)?;
        self.workers[relays[1]].send_signal("CONT")
    }

    /// Returns the zone of the relay whose update is blocked. A small round may have no such
    /// update.
    fn find_hanging_relay(&mut self) -> Result<Option<usize>, Error> {
        let deadline = Instant::now() + 5 * SECOND;
        while Instant::now() < deadline {
            let application_name = self.database.run_query(
                "SELECT application_name FROM pg_stat_activity WHERE wait_event = 'PgSleep' LIMIT 1",
            )?;
            if let Some(zone) = application_name.trim().strip_prefix("zone-") {
                return Ok(Some(zone.parse()?));
            }
            self.sleep_and_monitor(SECOND / 5)?;
        }
        Ok(None)
    }
}
