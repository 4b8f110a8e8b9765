//! Matches a [`RowId`] in SQL. After a failover or a restore, a row's number can be reused, so a
//! number that was read in an earlier transaction is always matched together with its fingerprint.

use surebus_core::store::RowId;

use crate::{dialect::Dialect, driver::Param};

/// A condition that a row's `number` is in the list that is bound at `placeholder`.
pub(super) fn number_in_sql<DB: Dialect>(placeholder: &str) -> String {
    DB::in_subquery("number", &DB::select_integers(placeholder))
}

/// The expression for a row's fingerprint. It uses only columns that no statement updates.
///
/// A row is read only once it is due, so on one clock any later row has a later `first_due`. The
/// clocks of two servers can differ, so PostgreSQL adds the message id.
pub(super) fn fingerprint_sql<DB: Dialect>() -> &'static str {
    if DB::IS_EMBEDDED {
        "((first_due << 20) + (number & 1048575))"
    } else {
        "hashtextextended(message_id || number, first_due)"
    }
}

/// Row ids as the parameters `$2` and `$3` of a statement whose `$1` is the bus.
pub(super) struct RowIds {
    sequences: Vec<i64>,
    fingerprints: Vec<i64>,
}

impl RowIds {
    pub(super) fn new(ids: &[RowId]) -> Self {
        let (sequences, fingerprints) = ids.iter().map(|id| (id.sequence, id.fingerprint)).unzip();
        Self { sequences, fingerprints }
    }

    pub(super) fn to_params<'a>(&'a self, bus: &'a str) -> [Param<'a>; 3] {
        [bus.into(), self.sequences[..].into(), self.fingerprints[..].into()]
    }

    /// A condition that selects these rows of the bus by the primary key. `bus || ''` and `IS TRUE`
    /// keep the planner from choosing another index, or a join.
    pub(super) fn included_sql<DB: Dialect>() -> String {
        let (fingerprint, fingerprints) = (fingerprint_sql::<DB>(), DB::select_integers("$3"));
        let is_listed = number_in_sql::<DB>("$2");
        format!("{is_listed} AND bus || '' = $1 AND ({fingerprint} IN ({fingerprints})) IS TRUE")
    }

    /// A condition that a row is none of these.
    pub(super) fn excluded_sql<DB: Dialect>() -> String {
        let (sequences, fingerprints) = (DB::select_integers("$2"), DB::select_integers("$3"));
        let fingerprint = fingerprint_sql::<DB>();
        format!("(number NOT IN ({sequences}) OR {fingerprint} NOT IN ({fingerprints}))")
    }
}
