//! The `sink` table. Its `type` picks a sink, which reads its own keys. Those of another sink are refused.

use serde_json::{Map, Value, json};

use crate::sink::{AnySink, Location, SinkFactory, SinkType};
use crate::sinks::BUILT_IN;
use crate::state::{Address, DestinationId};
use crate::util::lenient::one_of;
use crate::util::{Error, Result, digest};

/// What a state records for a sink that a program has handed over ready-made.
const OWN_TYPE: &str = "own";
const STDOUT: &str = "stdout";

/// The sink of a job. Not `Debug`, since its settings may hold secrets.
pub(crate) struct ChosenSink {
    /// None if the settings name no sink, which means stdout.
    named_type: Option<&'static str>,
    pub factory: Box<dyn SinkFactory>,
}

impl ChosenSink {
    pub fn own(sink: AnySink) -> Self {
        Self { named_type: Some(OWN_TYPE), factory: Box::new(sink) }
    }

    pub fn is_named(&self) -> bool {
        self.named_type.is_some()
    }

    pub fn type_name(&self) -> &'static str {
        self.named_type.unwrap_or(STDOUT)
    }

    pub fn is_stdout(&self) -> bool {
        self.type_name() == STDOUT
    }

    /// What the state knows this sink by.
    pub fn destination_id(&self) -> Result<DestinationId> {
        let mut id = DestinationId { sink_type: self.type_name().into(), place: None, address: None };
        match self.factory.location()? {
            Location::Unnamed => {}
            Location::Address { shown, whole } => id.address = Some(Address { shown, digest: digest(&whole) }),
            Location::Storage(place) => id.place = Some(place),
        }
        Ok(id)
    }

    /// The keys of `dmux` whose default depends on the sink.
    pub fn dmux_defaults(&self) -> Map<String, Value> {
        let profile = self.factory.profile();
        let mut defaults = Map::new();
        if let Some(workers) = profile.workers {
            defaults.insert("size".into(), workers.into());
        }
        if let Some(batch_size) = profile.batch_size {
            defaults.insert("batch_size".into(), batch_size.into());
            defaults.insert("batch_per_key".into(), 0.into());
        }
        defaults
    }
}

/// The values of `sink.type` that a job knows.
pub(crate) struct SinkTypes(Vec<SinkType>);

impl Default for SinkTypes {
    fn default() -> Self {
        Self(BUILT_IN.into())
    }
}

fn keys_of(sink_type: &SinkType) -> Map<String, Value> {
    (sink_type.schema)()["properties"].as_object().cloned().unwrap_or_default()
}

impl SinkTypes {
    /// It takes the place of a type with the same name.
    pub fn add(&mut self, added: SinkType) {
        match self.0.iter_mut().find(|known| known.name == added.name) {
            Some(known) => *known = added,
            None => self.0.push(added),
        }
    }

    /// The JSON Schema of the table, with the keys of all sinks together.
    pub fn json_schema(&self) -> Value {
        let names: Vec<_> = self.0.iter().map(|sink_type| sink_type.name).collect();
        let mut properties = Map::from_iter([("type".into(), json!({"description": "The sink.", "enum": names}))]);
        for (key, schema) in self.0.iter().flat_map(keys_of) {
            let joined = match properties.remove(&key) {
                Some(other) if other != schema => json!({"anyOf": [other, schema]}),
                _ => schema,
            };
            properties.insert(key, joined);
        }
        json!({"type": "object", "properties": properties, "additionalProperties": false})
    }

    /// The table, with its `type`, that a value of `--sink` stands for.
    pub fn table_for_flag(&self, flag: &str) -> Result<Map<String, Value>> {
        for sink_type in &self.0 {
            if let Some(Value::Object(mut table)) = (sink_type.table_for_flag)(flag) {
                table.insert("type".into(), sink_type.name.into());
                return Ok(table);
            }
        }
        let forms: Vec<_> = self.0.iter().flat_map(|sink_type| sink_type.flag_forms).copied().collect();
        Err(Error::setting("sink.type", format_args!("--sink takes one of {}", forms.join(", "))))
    }

    /// The type that `table` names or implies, if any.
    pub fn type_of(&self, table: &Value) -> Result<Option<SinkType>> {
        let Some(named) = table.get("type") else {
            return Ok(self.0.iter().copied().find(|sink_type| (sink_type.is_implied_by)(table)));
        };
        let choices: Vec<_> = self.0.iter().map(|sink_type| (sink_type.name, *sink_type)).collect();
        one_of(named, &choices).map(Some).map_err(|problem| Error::setting("sink.type", problem))
    }

    pub fn read(&self, table: &Value) -> Result<ChosenSink> {
        let named = self.type_of(table)?;
        if named.is_none() && table.get("command").is_some() {
            return Err(Error::setting("sink.type", "must say whether sink.command is \"kcl\" or \"lambda\""));
        }
        self.refuse_foreign_keys(table, named)?;
        let Some(sink_type) = named else {
            return Ok(ChosenSink { named_type: None, ..self.read(&json!({"type": STDOUT}))? });
        };
        let mut own_keys = table.as_object().cloned().unwrap_or_default();
        own_keys.remove("type");
        Ok(ChosenSink { named_type: Some(sink_type.name), factory: (sink_type.read)(&own_keys.into())? })
    }

    /// A key that its sink never sees would send the records somewhere else than its author thinks.
    fn refuse_foreign_keys(&self, table: &Value, chosen: Option<SinkType>) -> Result<()> {
        let own = chosen.as_ref().map(keys_of).unwrap_or_default();
        let mut keys = table.as_object().into_iter().flat_map(Map::keys);
        let Some(key) = keys.find(|key| *key != "type" && !own.contains_key(*key)) else { return Ok(()) };
        let owners = self.0.iter().filter(|other| keys_of(other).contains_key(key));
        let owners = owners.map(|owner| owner.name).collect::<Vec<_>>().join(" or ");
        let problem = match chosen {
            Some(chosen) => {
                format!("but the sink is {}; remove the key, or the keys of the sink that you do not mean", chosen.name)
            }
            None => {
                "but no sink is chosen, so records would go to stdout; set sink.type, sink.endpoint or sink.path".into()
            }
        };
        Err(Error::setting(&format!("sink.{key}"), format_args!("is a key of the {owners} sink, {problem}")))
    }
}
