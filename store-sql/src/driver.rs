//! Binds parameters and runs statements, with the same signatures for every database.

use std::time::Duration;

use sqlx::Database;

/// A parameter of a statement.
#[derive(Clone, Copy)]
pub enum Param<'a> {
    Integer(Option<i64>),
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
    /// The list that [`select_integers`](crate::dialect::SqlSyntax::select_integers) reads.
    Integers(&'a [i64]),
}

impl From<i64> for Param<'_> {
    fn from(number: i64) -> Self {
        Self::Integer(Some(number))
    }
}

impl From<u32> for Param<'_> {
    fn from(number: u32) -> Self {
        i64::from(number).into()
    }
}

impl From<Duration> for Param<'_> {
    fn from(duration: Duration) -> Self {
        i64::try_from(duration.as_nanos().div_ceil(1_000_000))
            .unwrap_or(i64::MAX)
            .min(1 << 60)
            .into()
    }
}

impl<'a> From<&'a str> for Param<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Some(text))
    }
}

impl<'a> From<&'a [i64]> for Param<'a> {
    fn from(numbers: &'a [i64]) -> Self {
        Self::Integers(numbers)
    }
}

/// Converts a column of milliseconds. A negative value, which is a time in the past, becomes zero.
pub(crate) fn duration_from_millis(millis: i64) -> Duration {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}

/// Runs statements. sqlx's own generic API would need a long list of trait bounds on each caller.
pub trait Driver: Database {
    /// Runs `sql`, and returns the number of affected rows.
    fn execute(
        connection: &mut Self::Connection,
        sql: String,
        params: &[Param<'_>],
    ) -> impl Future<Output = sqlx::Result<u64>> + Send;

    fn fetch(
        connection: &mut Self::Connection,
        sql: String,
        params: &[Param<'_>],
    ) -> impl Future<Output = sqlx::Result<Vec<Self::Row>>> + Send;

    /// Runs several statements, which have no parameters.
    fn run_script(
        connection: &mut Self::Connection,
        sql: String,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn get_i64(row: &Self::Row, index: usize) -> sqlx::Result<Option<i64>>;

    fn get_text(row: &Self::Row, index: usize) -> sqlx::Result<Option<String>>;

    fn get_bytes(row: &Self::Row, index: usize) -> sqlx::Result<Vec<u8>>;
}

/// Implements [`Driver`]. `$encode_integers` converts a [`Param::Integers`] to a type that the
/// database can bind.
///
/// `AssertSqlSafe` holds because every statement is built from this crate's own SQL text, and all
/// other input is bound as a parameter.
macro_rules! impl_driver {
    ($database:ty, $encode_integers:expr) => {
        const _: () = {
            use sqlx::{AssertSqlSafe, Database, Executor, Row as _, query::Query};
            use $crate::driver::{Driver, Param};

            type Arguments = <$database as Database>::Arguments;

            fn build_query(
                sql: String,
                params: &[Param<'_>],
            ) -> Query<'static, $database, Arguments> {
                params.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, param| match *param {
                    Param::Integer(number) => query.bind(number),
                    Param::Text(text) => query.bind(text),
                    Param::Bytes(bytes) => query.bind(bytes),
                    Param::Integers(numbers) => query.bind($encode_integers(numbers)),
                })
            }

            impl Driver for $database {
                async fn execute(
                    connection: &mut Self::Connection,
                    sql: String,
                    params: &[Param<'_>],
                ) -> sqlx::Result<u64> {
                    Ok(build_query(sql, params).execute(connection).await?.rows_affected())
                }

                async fn fetch(
                    connection: &mut Self::Connection,
                    sql: String,
                    params: &[Param<'_>],
                ) -> sqlx::Result<Vec<Self::Row>> {
                    build_query(sql, params).fetch_all(connection).await
                }

                async fn run_script(
                    connection: &mut Self::Connection,
                    sql: String,
                ) -> sqlx::Result<()> {
                    connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))).await.map(drop)
                }

                fn get_i64(row: &Self::Row, index: usize) -> sqlx::Result<Option<i64>> {
                    row.try_get(index)
                }

                fn get_text(row: &Self::Row, index: usize) -> sqlx::Result<Option<String>> {
                    row.try_get(index)
                }

                fn get_bytes(row: &Self::Row, index: usize) -> sqlx::Result<Vec<u8>> {
                    row.try_get(index)
                }
            }
        };
    };
}
pub(crate) use impl_driver;
