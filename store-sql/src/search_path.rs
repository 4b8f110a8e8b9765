//! Restricts a store to the first schema of PostgreSQL's `search_path`.
//!
//! Unqualified names resolve to the first schema that has the table. Without a check, a schema that
//! has not been migrated would share the tables of a later one.

use surebus_core::store::StoreError;

use crate::{dialect::Dialect, session::Session};

const SELECT_LOCATION: &str = "SELECT current_setting('search_path'), CAST(current_user AS TEXT), \
     (SELECT CAST(name AS TEXT) FROM unnest(current_schemas(false)) AS name \
      WHERE NOT starts_with(name, 'pg_') LIMIT 1), \
     (SELECT CAST(nspname AS TEXT) FROM pg_class JOIN pg_namespace ON relnamespace = pg_namespace.oid \
      WHERE pg_class.oid = to_regclass('surebus_migrations')), \
     CAST(CAST(has_table_privilege(to_regclass('surebus_migrations'), 'SELECT') AS INT) AS BIGINT)";

/// The entry for the schema that has the role's name. That schema need not exist.
const USER_ENTRY: &str = "$user";

/// The last version whose `migrate` accepted tables in any schema of the path.
pub(crate) const LAST_UNCHECKED_VERSION: usize = 1;

/// Recorded beside the real versions when tables are upgraded from [`LAST_UNCHECKED_VERSION`].
pub(crate) const UPGRADED_MARKER_VERSION: usize = 0;

/// The schema that the names of the store's tables resolve to.
pub(crate) enum Location {
    Nowhere,
    FirstSchema,
    LaterSchema(LaterSchema),
}

pub(crate) struct LaterSchema {
    name: String,
    is_readable: bool,
    first_schema: String,
    /// Whether the first schema is in the path only as [`USER_ENTRY`].
    is_first_implicit: bool,
}

/// Fails if the path's first schema cannot be used, since PostgreSQL would skip it.
pub(crate) async fn locate_tables<DB: Dialect>(
    session: &mut Session<DB>,
) -> Result<Location, StoreError> {
    let rows = session.fetch(SELECT_LOCATION.into(), &[], |row| {
        Ok((
            row.read_text()?,
            row.read_text()?,
            row.read_text()?,
            row.read_optional_text()?,
            row.read_i64()? == 1,
        ))
    });
    let (path, user, first_schema, table_schema, is_readable) =
        rows.await?.pop().unwrap_or_default();
    let is_usable_entry =
        |entry: &String| !entry.starts_with("pg_") && (entry != USER_ENTRY || user == first_schema);
    let first_entry = parse_entries(&path).into_iter().find(is_usable_entry).unwrap_or_default();
    let is_first_implicit = first_entry == USER_ENTRY;
    if !is_first_implicit && first_entry != first_schema {
        return Err(StoreError::misconfigured(format!(
            "`search_path` is {path:?}, but schema {first_entry:?} does not exist or role {user:?} \
             lacks USAGE on it; create it, grant USAGE, or remove it from `search_path`"
        )));
    }
    Ok(match table_schema {
        None => Location::Nowhere,
        Some(name) if name == first_schema => Location::FirstSchema,
        Some(name) => Location::LaterSchema(LaterSchema {
            name,
            is_readable,
            first_schema,
            is_first_implicit,
        }),
    })
}

/// Splits a list of SQL identifiers. Unquoted ones are folded to lower case.
fn parse_entries(path: &str) -> Vec<String> {
    let mut is_quoted = false;
    let is_separator = |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    };
    let unquote =
        |entry: &str| match entry.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(name) => name.replace("\"\"", "\""),
            None => entry.to_ascii_lowercase(),
        };
    path.split(is_separator).map(str::trim).map(unquote).collect()
}

impl LaterSchema {
    /// The error for any call but `migrate`.
    pub(crate) fn to_error(&self) -> StoreError {
        let Self { name, first_schema, .. } = self;
        StoreError::misconfigured(format!(
            "the surebus tables are in schema {name:?}, but the first schema of `search_path` is \
             {first_schema:?}; to use those tables, put {name:?} first in `search_path`; for \
             separate tables, run `migrate` once with `search_path` set to {first_schema:?} alone"
        ))
    }

    /// Fails if this installation may be using these tables, since new tables in the first schema
    /// would shadow them.
    pub(crate) async fn verify_can_be_shadowed<DB: Dialect>(
        &self,
        session: &mut Session<DB>,
    ) -> Result<(), StoreError> {
        // The alias gives this statement its own cached plan, separate from the plan for the first
        // schema.
        let select_unchecked = format!(
            "SELECT count(*) FROM surebus_migrations AS later_schema HAVING \
             max(version) = {LAST_UNCHECKED_VERSION} OR min(version) = {UPGRADED_MARKER_VERSION}"
        );
        if self.is_readable
            && (self.is_first_implicit || session.fetch_i64(select_unchecked, &[]).await?.is_some())
        {
            return Err(self.to_error());
        }
        tracing::warn!(
            schema = self.first_schema,
            ignored_schema = self.name,
            "creating the surebus tables in the first schema of `search_path`; a later schema has its own"
        );
        Ok(())
    }
}
