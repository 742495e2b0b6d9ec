//! One column of a batch, as a `text[]` parameter in the binary form. Its texts need no escapes there.

use std::error::Error;

use bytes::{BufMut, BytesMut};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

const NULL: i32 = -1;

/// `unnest` pads a short array with nulls. So the nulls at the end are left out, and a column without values takes no memory.
#[derive(Debug, Default)]
pub(super) struct TextArray {
    elements: Vec<u8>,
    length: usize,
}

impl TextArray {
    /// Rows must come in ascending order.
    pub fn set(&mut self, row: usize, text: &str) {
        for _ in self.length..row {
            self.elements.put_i32(NULL);
        }
        self.elements.put_i32(text.len() as i32);
        self.elements.put_slice(text.as_bytes());
        self.length = row + 1;
    }
}

impl ToSql for TextArray {
    fn to_sql(&self, _type: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let (dimensions, has_nulls, lower_bound) = (1, 1, 1);
        for number in [dimensions, has_nulls, Type::TEXT.oid(), self.length.try_into()?, lower_bound] {
            out.put_u32(number);
        }
        out.put_slice(&self.elements);
        Ok(IsNull::No)
    }

    fn accepts(given: &Type) -> bool {
        *given == Type::TEXT_ARRAY
    }

    to_sql_checked!();
}
