//! One round: start the load, inject faults, send more load, and wait until every message is
//! settled.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use test_kit::proxy::Proxy;

use super::{
    drill_run::DrillRun,
    schedule::{Fault, Round},
    worker::Role,
};
use crate::{Error, event_log::unix_time_ms, servers::ZONE_COUNT, timeouts::FAILOVER_TIMEOUT};

const SECOND: Duration = Duration::from_secs(1);

/// The zone and the broker node that a fault affects.
#[derive(Clone, Copy, Debug)]
pub(super) struct FaultTarget {
    zone: usize,
    /// Whether a network fault affects only `zone`.
    single_zone: bool,
    /// Whether a network fault leaves the database connections intact.
    broker_only: bool,
    node: usize,
}

impl FaultTarget {
    pub(super) fn random(rng: &mut Rng, node: usize) -> Self {
        Self {
            zone: rng.usize(..ZONE_COUNT),
            single_zone: rng.bool(),
            broker_only: rng.bool(),
            node,
        }
    }
}

impl DrillRun {
    /// Sends every message below `end_number`. Returns whether all were settled.
    pub(super) fn run_round(
        &mut self,
        round: &Round,
        end_number: u64,
        rng: &mut Rng,
    ) -> Result<bool, Error> {
        let kills_leader = round.fault == Some(Fault::KillLeader);
        let target =
            FaultTarget::random(rng, if kills_leader { self.broker.find_leader()? } else { 0 });
        let quarter = (end_number - self.send_limit.end_number) / 4;
        println!("{} up to message {end_number}: {round:?} {target:?}", format_time_of_day());

        if let Some(fault) = round.fault {
            self.prepare_fault(fault)?;
        }
        self.raise_send_limit(end_number - 2 * quarter, 2 * SECOND);
        self.sleep_and_monitor(Duration::from_millis(rng.u64(200..1000)))?;
        for role in &round.kills {
            self.kill_worker(*role, rng.usize(..ZONE_COUNT))?;
        }
        let fault_duration =
            round.fault.map(|fault| self.inject_fault(fault, target)).transpose()?;
        self.raise_send_limit(end_number - quarter, SECOND);
        if let Some((fault, fault_duration)) = round.fault.zip(fault_duration) {
            self.sleep_and_monitor(fault_duration)?;
            self.end_fault(fault, target, end_number)?;
        }
        let fault_ended_at = unix_time_ms();
        self.checker.record_fault_end(fault_ended_at);
        self.raise_send_limit(end_number, SECOND);
        let settled = self.wait_until_settled()?;
        let recovery_ms = unix_time_ms() - fault_ended_at;
        let stall_ms = if settled { self.checker.max_stall_ms() } else { recovery_ms };
        if round.fault == Some(Fault::SilenceDatabase) {
            let max_stall_s = &mut self.counters.silent_database_stall_s;
            *max_stall_s = max_stall_s.max(stall_ms as f64 / 1000.0);
        } else {
            self.record_stall(stall_ms);
        }
        self.counters.slowest_recovery_s =
            self.counters.slowest_recovery_s.max(recovery_ms as f64 / 1000.0);
        let outcome = if settled { "settled" } else { "NOT SETTLED" };
        println!("    {outcome} {recovery_ms} ms later, with a stall of {stall_ms} ms");
        if kills_leader {
            self.broker.restart(target.node)?;
        }
        Ok(settled)
    }

    pub(super) fn sleep_and_monitor(&mut self, duration: Duration) -> Result<(), Error> {
        self.wait_until(duration, |_| false).map(drop)
    }

    /// For a consumer, waits up to 2 seconds for one that is running a handler, and kills that one.
    fn kill_worker(&mut self, role: Role, zone: usize) -> Result<(), Error> {
        let candidates =
            [self.find_worker(role, zone), self.find_worker(role, (zone + 1) % ZONE_COUNT)];
        let find_busy = |run: &Self| {
            candidates.into_iter().find(|index| run.checker.is_busy(run.workers[*index].id()))
        };
        if role == Role::Consumer {
            self.wait_until(2 * SECOND, |run| find_busy(run).is_some())?;
        }
        let index = find_busy(self).unwrap_or(candidates[0]);
        self.workers[index].kill();
        self.read_new_events()?;
        self.counters.kills += 1;
        self.counters.kills_in_flight += u64::from(self.checker.is_busy(self.workers[index].id()));
        self.replace_worker(index)
    }

    /// Runs before the round's load.
    fn prepare_fault(&mut self, fault: Fault) -> Result<(), Error> {
        match fault {
            Fault::DatabaseFailover => self.start_standby(),
            Fault::DeleteSubscription => self.broker.delete_subscription_before_load(),
            _ => Ok(()),
        }
    }

    /// Returns the duration of the fault.
    pub(super) fn inject_fault(
        &mut self,
        fault: Fault,
        target: FaultTarget,
    ) -> Result<Duration, Error> {
        self.counters.other_faults += 1;
        let beyond_failover_timeout = FAILOVER_TIMEOUT + 4 * SECOND;
        match fault {
            Fault::Freeze(role) => {
                let index = self.find_worker(role, target.zone);
                return self.workers[index].send_signal("STOP").map(|()| beyond_failover_timeout);
            }
            Fault::BlackHole { .. } => {
                self.select_proxies(target).for_each(|proxy| proxy.set_black_hole(true));
                return Ok(beyond_failover_timeout);
            }
            Fault::Delay => {
                self.select_proxies(target)
                    .for_each(|proxy| proxy.set_round_trip_delay(SECOND / 2));
                return Ok(4 * SECOND);
            }
            Fault::PushBack => return self.broker.set_backpressure(true).map(|()| 4 * SECOND),
            Fault::KillBroker => return self.broker.kill(target.node).map(|()| 2 * SECOND),
            Fault::KillDatabase => return self.database.kill().map(|()| 3 * SECOND),
            Fault::DatabaseFailover => return self.stop_replication().map(|()| SECOND),
            Fault::SilenceDatabase => {
                self.database.proxies.iter().for_each(Proxy::stall_connections);
            }
            Fault::DeleteSubscription => self.broker.delete_binding()?,
            Fault::DeleteTopic => self.broker.delete_topic()?,
            Fault::KillLeader => self.broker.kill(target.node)?,
            Fault::Terminate(role) => self.restart_worker(self.find_worker(role, target.zone))?,
            Fault::ForgetClients => self.broker.discard_locks_and_detach(),
            Fault::Strand => self
                .select_proxies(FaultTarget { broker_only: true, ..target })
                .for_each(Proxy::half_open_connections),
            Fault::Cut => self.select_proxies(target).for_each(Proxy::close_connections),
        }
        Ok(Duration::ZERO)
    }

    fn end_fault(
        &mut self,
        fault: Fault,
        target: FaultTarget,
        end_number: u64,
    ) -> Result<(), Error> {
        match fault {
            Fault::Freeze(role) => {
                let index = self.find_worker(role, target.zone);
                self.workers[index].send_signal("CONT")?;
            }
            Fault::BlackHole { then_cut } => {
                self.select_proxies(target).filter(|_| then_cut).for_each(Proxy::close_connections);
                self.select_proxies(target).for_each(|proxy| proxy.set_black_hole(false));
            }
            Fault::Delay => self
                .select_proxies(target)
                .for_each(|proxy| proxy.set_round_trip_delay(Duration::ZERO)),
            Fault::PushBack => self.broker.set_backpressure(false)?,
            Fault::KillBroker => self.broker.restart(target.node)?,
            Fault::KillDatabase => self.database.start()?,
            Fault::DatabaseFailover => self.fail_over(end_number)?,
            Fault::KillLeader
            | Fault::SilenceDatabase
            | Fault::DeleteSubscription
            | Fault::DeleteTopic
            | Fault::Terminate(_)
            | Fault::ForgetClients
            | Fault::Cut
            | Fault::Strand => {}
        }
        Ok(())
    }

    pub(super) fn restart_worker(&mut self, index: usize) -> Result<(), Error> {
        self.terminate_worker(index)?;
        self.replace_worker(index)
    }

    pub(super) fn terminate_worker(&mut self, index: usize) -> Result<(), Error> {
        if !self.workers[index].terminate()? {
            println!("the {:?} did not exit cleanly on SIGTERM", self.workers[index].config.role);
            self.counters.crashes += 1;
        }
        Ok(())
    }

    fn select_proxies(&self, target: FaultTarget) -> impl Iterator<Item = &Proxy> {
        let zones = (0..ZONE_COUNT).filter(move |zone| !target.single_zone || *zone == target.zone);
        zones.flat_map(move |zone| {
            let broker = self.broker.proxies(zone);
            let skips_database = target.broker_only && !broker.is_empty();
            broker.into_iter().chain((!skips_database).then_some(&self.database.proxies[zone]))
        })
    }
}

/// Returns the current time in the format of the workers' logs.
pub(super) fn format_time_of_day() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()[11..19].to_owned()
}
