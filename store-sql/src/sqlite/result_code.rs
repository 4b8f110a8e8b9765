//! Classifies SQLite's result codes, which its page "Result and Error Codes" lists.

use crate::error_class::ErrorClass::{self, *};

pub(super) fn classify(code: &str) -> ErrorClass {
    let Ok(extended_code) = code.parse::<u32>() else { return Statement };
    match (extended_code, extended_code & 0xff) {
        // BUSY_SNAPSHOT, SCHEMA.
        (517, _) | (_, 17) => Conflict,
        // READONLY and READONLY_DIRECTORY: the file's permissions, or the mode that it was opened in.
        (8 | 1544, _) => ReadOnly,
        // The other kinds of READONLY, and IOERR.
        (_, 8 | 10) => Session,
        // BUSY, LOCKED, FULL, PROTOCOL.
        (_, 5 | 6 | 13 | 15) => Host,
        // INTERNAL, ABORT, NOMEM, INTERRUPT.
        (_, 2 | 4 | 7 | 9) => Interrupted,
        // PERM, CORRUPT, CANTOPEN, NOLFS, NOTADB.
        (_, 3 | 11 | 14 | 22 | 26) => Configuration,
        // TOOBIG, CONSTRAINT, MISMATCH.
        (_, 18..=20) => Data,
        // ERROR, NOTFOUND, MISUSE, AUTH, RANGE.
        _ => Statement,
    }
}
