//! Inserts outbox rows.

use surebus_core::store::{NewRow, OutboxWriter, StoreError, async_trait};

use crate::{dialect::Dialect, driver::Param, error::convert_error, store::SqlStore};

const MAX_ROWS_PER_INSERT: usize = 128;
const PARAMS_PER_ROW: usize = 7;

#[async_trait]
impl<DB: Dialect> OutboxWriter for SqlStore<DB> {
    type Connection = DB::Connection;

    async fn write_rows(
        &self,
        connection: &mut DB::Connection,
        bus: &str,
        mut rows: &[NewRow],
    ) -> Result<(), StoreError> {
        while !rows.is_empty() {
            // Each chunk's size is a power of two, so that a connection prepares few distinct
            // statements.
            let (chunk, remaining_rows) =
                rows.split_at(1 << rows.len().min(MAX_ROWS_PER_INSERT).ilog2());
            let params: Vec<_> =
                [bus.into()].into_iter().chain(chunk.iter().flat_map(row_params)).collect();
            DB::execute(connection, insert_sql::<DB>(chunk.len()), &params)
                .await
                .map_err(convert_error::<DB>)?;
            rows = remaining_rows;
        }
        Ok(())
    }
}

fn row_params(NewRow { record, delay, ticket }: &NewRow) -> [Param<'_>; PARAMS_PER_ROW] {
    [
        (*delay).into(),
        Param::Integer(*ticket),
        record.message_id.as_str().into(),
        record.destination.as_str().into(),
        Param::Text(record.key.as_deref()),
        record.envelope.as_str().into(),
        Param::Bytes(&record.body),
    ]
}

fn insert_sql<DB: Dialect>(row_count: usize) -> String {
    let now = DB::NOW;
    let values = (0..row_count).map(|row_index| {
        let [delay, rest @ ..]: [_; PARAMS_PER_ROW] =
            std::array::from_fn(|index| format!("${}", 2 + row_index * PARAMS_PER_ROW + index));
        // `NOW` is rounded down, so 1 ms is added to keep a scheduled row from being sent early.
        format!(
            "($1, CASE WHEN {delay} = 0 THEN 0 ELSE {now} + {delay} + 1 END, {now} + {delay}, {})",
            rest.join(", ")
        )
    });
    format!(
        "INSERT INTO surebus_outbox \
         (bus, due, first_due, ticket, message_id, destination, key, envelope, body) VALUES {} {}",
        values.collect::<Vec<_>>().join(", "),
        DB::NOTIFY_CLAUSE
    )
}
