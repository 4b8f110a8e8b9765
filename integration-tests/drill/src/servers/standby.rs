//! A PostgreSQL standby that streams from the drill's primary, asynchronously.

use std::{collections::BTreeSet, fs};

use test_kit::proxy::Proxy;

use super::native::{NativeServer, postgres_url};
use crate::Error;

const ROW_SEQUENCE: &str = "surebus_outbox_number_seq";

pub(crate) struct Standby {
    server: NativeServer,
    replication_link: Proxy,
}

/// What the old primary had committed, and the standby never received.
pub(crate) struct LostCommits {
    /// The numbers of the messages whose outbox row or transactional effect is lost.
    pub(crate) messages: BTreeSet<u64>,
    pub(crate) row_numbers: Vec<u64>,
}

impl Standby {
    pub(crate) fn start(primary: &NativeServer) -> Result<Self, Error> {
        let server = NativeServer::postgres(&primary.directory.with_file_name("standby"))?;
        let replication_link = Proxy::start(&postgres_url(primary.port));
        primary.run_tool(&[
            "pg_basebackup",
            &format!("--dbname={}", replication_link.url()),
            &format!("--pgdata={}", server.directory.join("data").display()),
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ])?;
        server.start()?;
        Ok(Self { server, replication_link })
    }

    /// From now on, the commits of `primary` do not reach the standby. Returns the last outbox row
    /// number that the standby will not issue again.
    pub(crate) fn stop_replication(&self, primary: &NativeServer) -> Result<u64, Error> {
        self.replication_link.refuse_connections(true);
        self.replication_link.close_connections();
        self.server.run_query(
            "DO $$ BEGIN WHILE pg_last_wal_replay_lsn() < pg_last_wal_receive_lsn() \
             AND clock_timestamp() < now() + '1 s' LOOP PERFORM pg_sleep(0.01); END LOOP; END $$",
        )?;
        let last_number =
            self.server.run_query(&format!("SELECT last_value FROM {ROW_SEQUENCE}"))?;
        let last_number = last_number.trim().parse()?;
        // A standby's sequence is up to 32 ahead. The primary skips those numbers, as rolled-back
        // transactions would, so that even a few lost rows have their numbers reissued.
        primary.run_query(&format!(
            "DO $$ BEGIN WHILE (SELECT last_value FROM {ROW_SEQUENCE}) < {last_number} \
             LOOP PERFORM nextval('{ROW_SEQUENCE}'); END LOOP; END $$"
        ))?;
        Ok(last_number)
    }

    /// Kills `primary`, promotes the standby, and restarts it in the directory and on the port of
    /// `primary`. Clients are refused until [`Proxy::refuse_connections`] is turned off.
    pub(crate) fn replace_primary(self, primary: &NativeServer) -> Result<LostCommits, Error> {
        primary.proxies.iter().for_each(|proxy| proxy.refuse_connections(true));
        primary.kill()?;
        // Crash recovery shows exactly what the old primary had committed.
        primary.start()?;
        let old_commits = list_commits(primary)?;
        primary.kill()?;

        let promoted = self.server.run_query("SELECT pg_promote()")?;
        if promoted.trim() != "t" {
            return Err(format!("pg_promote() returned {promoted:?}; expected \"t\"").into());
        }
        let new_commits = list_commits(&self.server)?;
        self.server.kill()?;
        fs::remove_dir_all(primary.directory.join("data"))?;
        fs::rename(self.server.directory.join("data"), primary.directory.join("data"))?;
        primary.start()?;

        let lost = || old_commits.difference(&new_commits);
        Ok(LostCommits {
            messages: lost().filter_map(|commit| commit.message).collect(),
            row_numbers: lost().filter_map(|commit| commit.row_number).collect(),
        })
    }
}

/// A row of the outbox, or of the transactional handler's table.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Commit {
    /// `None` for an effect.
    row_number: Option<u64>,
    /// `None` for a handler's send, which commits with its effect.
    message: Option<u64>,
}

fn list_commits(server: &NativeServer) -> Result<BTreeSet<Commit>, Error> {
    let rows = server.run_query(
        "SELECT number, message_id FROM surebus_outbox UNION SELECT NULL, n::text FROM effects",
    )?;
    let columns = rows.lines().filter_map(|row| row.split_once('|'));
    let parse = |(number, id): (&str, &str)| Commit {
        row_number: number.parse().ok(),
        message: id.parse().ok(),
    };
    Ok(columns.map(parse).collect())
}
