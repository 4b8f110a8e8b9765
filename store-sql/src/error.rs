//! Converts sqlx's errors to [`StoreError`].

use std::{error::Error, io, iter};

use sqlx::error::DatabaseError;
use surebus_core::store::StoreError;

use crate::{dialect::Dialect, error_class::ErrorClass};

pub(crate) fn classify<DB: Dialect>(error: &sqlx::Error) -> ErrorClass {
    use sqlx::Error::{Database, Io, PoolClosed, PoolTimedOut, Protocol, Tls, WorkerCrashed};
    match error {
        Database(cause) => classify_database_error::<DB>(&**cause),
        Tls(_) => ErrorClass::Configuration,
        // The TLS library reports a rejected certificate as an I/O error.
        Io(cause)
            if cause.kind() == io::ErrorKind::InvalidData
                && cause.to_string().contains("certificate") =>
        {
            ErrorClass::Configuration
        }
        Io(_) | Protocol(_) | PoolTimedOut | PoolClosed | WorkerCrashed => ErrorClass::Connection,
        _ => ErrorClass::Statement,
    }
}

fn classify_database_error<DB: Dialect>(error: &dyn DatabaseError) -> ErrorClass {
    DB::classify_code(&error.code().unwrap_or_default(), error.message())
}

/// Converts the error of one of the store's own statements.
pub(crate) fn convert_error<DB: Dialect>(error: sqlx::Error) -> StoreError {
    build_error(classify::<DB>(&error), describe_error::<DB>(&error))
}

/// Converts the error of a commit or a rollback, which may come from the application's deferred
/// triggers or cancelled statements. An invalid statement is then the application's failure.
pub(crate) fn convert_transaction_error<DB: Dialect>(error: sqlx::Error) -> StoreError {
    match classify::<DB>(&error) {
        ErrorClass::Statement => StoreError::refused(describe_error::<DB>(&error)),
        class => build_error(class, describe_error::<DB>(&error)),
    }
}

fn build_error(class: ErrorClass, text: String) -> StoreError {
    match class {
        ErrorClass::Connection | ErrorClass::Interrupted => StoreError::unavailable(text),
        ErrorClass::Host | ErrorClass::Session => StoreError::degraded(text),
        ErrorClass::Conflict => StoreError::conflict(text),
        ErrorClass::ReadOnly | ErrorClass::Configuration | ErrorClass::Statement => {
            StoreError::misconfigured(text)
        }
        ErrorClass::Data => StoreError::refused(text),
    }
}

fn describe_error<DB: Dialect>(error: &sqlx::Error) -> String {
    let name = DB::NAME;
    match error {
        sqlx::Error::Database(cause) => describe_database_error::<DB>(&**cause),
        sqlx::Error::PoolTimedOut => format!(
            "timed out waiting for a connection to {name}; check that it responds, and that the \
             pool's `max_connections` is sufficient"
        ),
        _ if classify::<DB>(error) == ErrorClass::Connection => {
            format!("{name} is unreachable: {error}")
        }
        _ => format!("{name} cannot be used: {error}"),
    }
}

fn describe_database_error<DB: Dialect>(error: &dyn DatabaseError) -> String {
    let (code, message) = (error.code().unwrap_or_default(), error.message());
    let fix = DB::suggest_fix(&code, message).map(|fix| format!("; {fix}")).unwrap_or_default();
    format!("{} returned error {code}: {message}{fix}", DB::NAME)
}

/// The maximum number of [`Error::source`] links to follow, since a chain can be cyclic.
const MAX_CHAIN_LENGTH: usize = 16;

/// Finds and classifies the first sqlx error among a handler's `error` and its sources.
pub(crate) fn find_sqlx_error<DB: Dialect>(
    error: &(dyn Error + 'static),
) -> Option<(ErrorClass, String)> {
    let chain = iter::successors(Some(error), |&error| error.source());
    chain.take(MAX_CHAIN_LENGTH).find_map(inspect_error::<DB>)
}

/// Converts the result of [`find_sqlx_error`]. Returns `None` if the handler itself is at fault.
pub(crate) fn convert_handler_error(class: ErrorClass, text: String) -> Option<StoreError> {
    match class {
        ErrorClass::Statement | ErrorClass::Data => None,
        // The error may come from another database, which the handler selected by the message's
        // content. So it counts as an outage only while this store's own check fails too.
        ErrorClass::Configuration => Some(StoreError::unavailable(text)),
        class => Some(build_error(class, text)),
    }
}

fn inspect_error<DB: Dialect>(error: &(dyn Error + 'static)) -> Option<(ErrorClass, String)> {
    // A transparent wrapper, such as `anyhow::Error`, exposes only the source of sqlx's error.
    let cause = match error.downcast_ref::<sqlx::Error>() {
        Some(sqlx::Error::Database(cause)) => &**cause,
        Some(error) => return Some((classify::<DB>(error), describe_error::<DB>(error))),
        None => &**error.downcast_ref::<Box<dyn DatabaseError>>()?,
    };
    Some((classify_database_error::<DB>(cause), describe_database_error::<DB>(cause)))
}
