//! The keys of a type of settings, taken from its JSON Schema. So no list of keys is kept by hand.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::Value;

/// A JSON Schema without references.
pub(crate) fn json_schema_of<T: JsonSchema>() -> Value {
    // A default would be given as Rust holds it, and not as a user writes it.
    let without_default = RecursiveTransform(|schema: &mut schemars::Schema| {
        schema.remove("default");
    });
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.with_transform(without_default).into_generator().into_root_schema_for::<T>().into()
}

/// A table's keys, each with its own keys. A plain value has none.
#[derive(Debug, Default)]
pub(crate) struct Keys(BTreeMap<String, Keys>);

impl Keys {
    pub fn of(schema: &Value) -> Self {
        let properties = schema["properties"].as_object().into_iter().flatten();
        Self(properties.map(|(name, schema)| (name.clone(), Self::of(schema))).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn is_plain_value(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.0.get(name)
    }

    /// The dotted name of every plain value.
    pub fn leaves(&self) -> Vec<String> {
        let mut leaves = Vec::new();
        for (name, keys) in &self.0 {
            if keys.is_plain_value() {
                leaves.push(name.clone());
            }
            leaves.extend(keys.leaves().iter().map(|leaf| format!("{name}.{leaf}")));
        }
        leaves
    }
}
