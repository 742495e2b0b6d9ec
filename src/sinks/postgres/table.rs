//! What the catalog says of the job's table.

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::failure::{Fault, Outcome};
use super::names::{TableName, quote};
use super::sql_type::SqlType;

/// Follows each column through its domains and its array to the type that reads a value.
const DESCRIBE: &str = "
    WITH RECURSIVE steps AS (
        SELECT attnum, 0 AS depth, atttypid AS type, atttypmod AS modifier, false AS is_array
        FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
      UNION ALL
        SELECT attnum, depth + 1, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
               greatest(modifier, typtypmod), is_array OR typtype <> 'd'
        FROM steps JOIN pg_type ON oid = type WHERE typtype = 'd' OR typcategory = 'A' AND typelem <> 0
    )
    SELECT DISTINCT ON (attnum)
        nspname::text AS schema, relname::text AS table, attname::text AS name,
        relpersistence = 'p' AS is_logged, type, format_type(type, -1) AS type_name, modifier, is_array,
        attgenerated <> '' OR attidentity = 'a' AS is_generated,
        coalesce(
            (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum),
            CASE WHEN attidentity <> ''
                 THEN format('nextval(%L)', pg_get_serial_sequence(attrelid::regclass::text, attname)) END,
            (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = atttypid)
        ) AS default,
        EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p' AND attnum = ANY(conkey)) AS is_key,
        to_regclass(format('%I.shardmux_positions', nspname)) IS NOT NULL AS has_positions,
        to_regclass(format('%I.shardmux_sideline', nspname)) IS NOT NULL AS has_sideline
    FROM steps JOIN pg_attribute USING (attnum)
        JOIN pg_class ON pg_class.oid = attrelid JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE attrelid = to_regclass($1) ORDER BY attnum, depth DESC";

pub(super) struct Table {
    pub schema: String,
    pub name: String,
    pub columns: Vec<TableColumn>,
    pub has_positions: bool,
    pub has_sideline: bool,
}

#[derive(PartialEq)]
pub(super) struct TableColumn {
    pub name: String,
    pub kind: SqlType,
    /// As SQL.
    pub default: Option<String>,
    /// The table takes no value for it.
    pub is_generated: bool,
    pub is_key: bool,
}

impl Table {
    pub async fn describe(client: &Client, name: &TableName) -> Outcome<Self> {
        let rows =
            client.query_typed(DESCRIBE, &[(&name.to_string(), Type::TEXT)]).await.map_err(Fault::not_a_refusal)?;
        let missing = || Fault::Outage(format!("PostgreSQL has no table {name}; `shardmux schema --sql` writes one"));
        let first = rows.first().ok_or_else(missing)?;
        if !first.get::<_, bool>("is_logged") {
            let problem =
                format!("the table {name} is UNLOGGED, so a crash would lose its rows and keep their positions");
            return Err(Fault::Outage(format!("{problem}; run ALTER TABLE {name} SET LOGGED")));
        }
        let columns = rows.iter().map(|row| TableColumn {
            name: row.get("name"),
            kind: SqlType::of_catalog(row.get("type"), row.get("type_name"), row.get("modifier"), row.get("is_array")),
            default: row.get("default"),
            is_generated: row.get("is_generated"),
            is_key: row.get("is_key"),
        });
        Ok(Self {
            schema: first.get("schema"),
            name: first.get("table"),
            columns: columns.collect(),
            has_positions: first.get("has_positions"),
            has_sideline: first.get("has_sideline"),
        })
    }

    /// The SQL for a table in the same schema.
    pub fn beside(&self, name: &str) -> String {
        format!("{}.{}", quote(&self.schema), quote(name))
    }
}
