//! The PostgreSQL sink as settings name it, and its part of `shardmux check`.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio_postgres::types::Type;

use super::database::{Database, Session};
use super::failure::{Fault, Outcome};
use super::settings::{Mode, PostgresSettings};
use super::sideline::PostgresSideline;
use super::sink::PostgresSink;
use super::statements::{self, Statement};
use super::{positions, sideline_table};
use crate::Result;
use crate::sink::{AnySink, Location, SinkContext, SinkFactory, SinkSettings, SinkSideline};

impl SinkSettings for PostgresSettings {
    const TYPE: &'static str = "postgres";
    const FLAG_FORMS: &'static [&'static str] = &["postgres://URL"];

    fn validate(&self) -> Result<()> {
        self.check_values()
    }

    fn is_implied_by(table: &Value) -> bool {
        table.get("url").and_then(Value::as_str).is_some_and(is_url)
    }

    fn table_for_flag(flag: &str) -> Option<Value> {
        is_url(flag).then(|| json!({"url": flag}))
    }
}

fn is_url(text: &str) -> bool {
    text.starts_with("postgres:") || text.starts_with("postgresql:")
}

#[async_trait]
impl SinkFactory for PostgresSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::transactional(PostgresSink::new(Database::new(self, context).await?, context)))
    }

    async fn own_sideline(&self, context: &SinkContext<'_>) -> Result<Option<Arc<dyn SinkSideline>>> {
        Ok(Some(Arc::new(PostgresSideline(Database::new(self, context).await?))))
    }

    async fn check(&self, context: &SinkContext<'_>) -> Result<String> {
        let database = Database::new(self, context).await?;
        Ok(database.run(|session| check(&database, session, context)).await?)
    }

    /// The server is left out, since a restore or a failover gives the same table another address.
    fn location(&self) -> Result<Location> {
        Ok(Location::Storage(self.table_name()?.to_string()))
    }
}

/// `EXPLAIN` judges a statement's columns, types and rights, and runs nothing.
async fn check(database: &Database, session: Session, context: &SinkContext<'_>) -> Outcome<String> {
    let Session { client, table, .. } = &session;
    let settings = &database.settings;
    if client.query_typed_one("SELECT current_setting('transaction_read_only') = 'on'", &[]).await?.get(0) {
        return Err(Fault::Outage("PostgreSQL is read-only; use the address of the writer".into()));
    }
    let batch = database.batch(table)?;
    let mut tried = vec![statements::main_statement(table, &batch, settings)];
    if settings.mode == Mode::Upsert && !context.dynamodb_streams().is_empty() {
        tried.push(statements::delete(table, &batch));
    }
    for Statement { sql, parameters } in tried {
        client.execute_typed(&format!("EXPLAIN {sql}"), &parameters).await?;
    }
    require_rights(&session, positions::TABLE, table.has_positions, &["SELECT", "INSERT", "UPDATE"]).await?;
    if table.has_sideline || context.dmux.sideline.is_some() {
        require_rights(&session, sideline_table::TABLE, table.has_sideline, &["SELECT", "INSERT", "UPDATE", "DELETE"])
            .await?;
    }
    let names: Vec<_> = batch.columns.iter().map(|column| column.name.as_str()).collect();
    let address = database.connector.server.address();
    Ok(format!(
        "PostgreSQL at {address} lets the job write to {}, with {}",
        table.beside(&table.name),
        names.join(", ")
    ))
}

async fn require_rights(session: &Session, name: &str, exists: bool, rights: &[&str]) -> Outcome<()> {
    let (question, object, rights) = if exists {
        ("has_table_privilege", session.table.beside(name), rights)
    } else {
        ("has_schema_privilege", session.table.schema.clone(), &["CREATE"][..])
    };
    for right in rights {
        let sql = format!("SELECT {question}($1, $2)");
        if !session.client.query_typed_one(&sql, &[(&object, Type::TEXT), (right, Type::TEXT)]).await?.get::<_, bool>(0)
        {
            return Err(Fault::Outage(format!("the user needs the right {right} on {object}, for {name}")));
        }
    }
    Ok(())
}
