//! Decodes the columns of a result row.

use crate::dialect::Dialect;

/// Reads the columns of a row from left to right. Where a method returns no `Option`, `NULL` is
/// read as the default value.
pub(crate) struct RowReader<'a, DB: Dialect> {
    row: &'a DB::Row,
    next_index: usize,
}

impl<'a, DB: Dialect> RowReader<'a, DB> {
    pub(crate) fn new(row: &'a DB::Row) -> Self {
        Self { row, next_index: 0 }
    }

    pub(crate) fn read_optional_i64(&mut self) -> sqlx::Result<Option<i64>> {
        DB::get_i64(self.row, self.take_index())
    }

    pub(crate) fn read_i64(&mut self) -> sqlx::Result<i64> {
        self.read_optional_i64().map(Option::unwrap_or_default)
    }

    pub(crate) fn read_count<T: TryFrom<i64> + Default>(&mut self) -> sqlx::Result<T> {
        self.read_i64().map(|number| number.try_into().unwrap_or_default())
    }

    pub(crate) fn read_optional_text(&mut self) -> sqlx::Result<Option<String>> {
        DB::get_text(self.row, self.take_index())
    }

    pub(crate) fn read_text(&mut self) -> sqlx::Result<String> {
        self.read_optional_text().map(Option::unwrap_or_default)
    }

    pub(crate) fn read_bytes(&mut self) -> sqlx::Result<Vec<u8>> {
        DB::get_bytes(self.row, self.take_index())
    }

    fn take_index(&mut self) -> usize {
        self.next_index += 1;
        self.next_index - 1
    }
}
