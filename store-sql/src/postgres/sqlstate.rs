//! Classifies PostgreSQL's SQLSTATE codes, which appendix A of its manual lists.

use crate::error_class::ErrorClass::{self, *};

const UNSUPPORTED_PARAMETER: &str = "unsupported startup parameter";

/// PgBouncer reports all its errors as 08P01. These parts of a message mark the permanent ones.
const PERMANENT_POOLER_ERRORS: [&str; 4] =
    [UNSUPPORTED_PARAMETER, "authentication failed", "no such database", "no such user"];

pub(super) fn classify(code: &str, message: &str) -> ErrorClass {
    match code {
        "08P01" if PERMANENT_POOLER_ERRORS.iter().any(|text| message.contains(text)) => {
            Configuration
        }
        // A concurrent change of a table's columns. sqlx prepares the statement again.
        "0A000" if message.contains("cached plan") => Conflict,
        _ if is_statement_cache_mismatch(code, message) => Session,
        // read_only_sql_transaction: a standby, or a primary that is being demoted.
        "25006" => Session,
        // in_failed_sql_transaction, transaction_integrity_constraint_violation.
        "25P02" | "40002" => Data,
        // idle_in_transaction_session_timeout, transaction_timeout, statement_completion_unknown.
        "25P03" | "25P04" | "40003" => Connection,
        // out_of_memory, configuration_limit_exceeded, query_canceled,
        // fdw_unable_to_establish_connection, internal_error.
        "53200" | "53400" | "57014" | "HV00N" | "XX000" => Interrupted,
        // object_in_use, undefined_file: a statement can also cause these every time.
        "55006" | "58P01" => Interrupted,
        // lock_not_available, cannot_connect_now.
        "55P03" | "57P03" => Host,
        // database_dropped.
        "57P04" => Configuration,
        _ => classify_by_class(code.get(..2).unwrap_or_default()),
    }
}

fn classify_by_class(class: &str) -> ErrorClass {
    match class {
        // Connection exception, operator intervention.
        "08" | "57" => Connection,
        // Insufficient resources, system error.
        "53" | "58" => Host,
        // Transaction rollback, snapshot too old.
        "40" | "72" => Conflict,
        // Invalid authorization, invalid catalog name, configuration file error, corruption.
        "28" | "3D" | "F0" | "XX" => Configuration,
        // Unsupported features, invalid names and states, routine errors, syntax and access rules.
        "03" | "09" | "0A" | "0B" | "0F" | "0L" | "0P" | "0Z" | "10" | "20" | "24" | "25"
        | "26" | "2B" | "2D" | "2F" | "34" | "38" | "39" | "3B" | "3F" | "42" | "55" | "HV" => {
            Statement
        }
        // 21, 22, 23, 27, 44, 54 and P0, and the codes that applications define.
        _ => Data,
    }
}

/// Whether the server lacks one of sqlx's prepared statements, or has another of that name.
fn is_statement_cache_mismatch(code: &str, message: &str) -> bool {
    matches!(code, "26000" | "42P05") && message.contains("sqlx_s_")
}

pub(super) fn suggest_fix(code: &str, message: &str) -> Option<&'static str> {
    if is_statement_cache_mismatch(code, message) {
        Some("behind a pooler in transaction mode, connect with `statement_cache_capacity(0)`")
    } else if code == "08P01" && message.contains(UNSUPPORTED_PARAMETER) {
        Some(
            "behind PgBouncer, connect with `extra_float_digits(None)`, and replace `options` by \
             `ALTER ROLE … SET`",
        )
    } else {
        (code == "42501").then_some("grant the privilege to the connection's role")
    }
}
