//! The calls that create, describe, list, write and reshard.

use serde_json::{Value, json};

use super::streams::{RETENTION_HOURS, Shard, Stream, World, now};
use super::wire::{Answer, Refusal, Request, pack, seconds, unpack};

const MOST_SHARDS: usize = 10_000;
const MOST_PUT_RECORDS: usize = 500;

impl World {
    pub fn create_stream(&mut self, request: &Request) -> Answer {
        let name: String = request.required("StreamName")?;
        let shards = if request.0["ShardCount"].is_null() { 4 } else { request.bounded("ShardCount", MOST_SHARDS)? };
        if !(1..=128).contains(&name.len())
            || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
        {
            return Err(Refusal::new("ValidationException", "StreamName must match [a-zA-Z0-9_.-]+"));
        }
        if self.streams.contains_key(&name) {
            return Err(Refusal::in_use(format!("Stream {name} already exists.")));
        }
        self.create(Stream::new(&name, shards, false));
        Ok(json!({}))
    }

    pub fn delete_stream(&mut self, request: &Request) -> Answer {
        let name = self.stream(&request.stream_name()?)?.name.clone();
        self.streams.remove(&name);
        Ok(json!({}))
    }

    pub fn list_streams(&self) -> Value {
        let names: Vec<_> =
            self.streams.values().filter(|stream| !stream.is_table).map(|stream| &stream.name).collect();
        json!({"StreamNames": names, "HasMoreStreams": false})
    }

    pub fn list_shards(&mut self, request: &Request) -> Answer {
        let (name, after) = match request.optional::<String>("NextToken")? {
            Some(_)
                if ["StreamName", "StreamARN", "ExclusiveStartShardId"]
                    .iter()
                    .any(|name| !request.0[name].is_null()) =>
            {
                return Err(Refusal::invalid("NextToken must be the only selector"));
            }
            Some(token) => unpack(&token)?,
            None => (request.stream_name()?, request.optional("ExclusiveStartShardId")?),
        };
        let limit = request.bounded("MaxResults", MOST_SHARDS)?.min(self.limits.page_shards);
        let (shards, last) = self.stream(&name)?.listing(after, limit);
        Ok(json!({"Shards": shards, "NextToken": last.map(|last| pack(&(name, last)))}))
    }

    pub fn describe_stream(&mut self, request: &Request) -> Answer {
        let page_shards = self.limits.page_shards;
        let stream = self.stream(&request.stream_name()?)?;
        let limit = request.bounded("Limit", if stream.is_table { 100 } else { MOST_SHARDS })?.min(page_shards);
        let (shards, last) = stream.listing(request.optional("ExclusiveStartShardId")?, limit);
        let status = if stream.is_disabled { "DISABLED" } else { "ENABLED" };
        let mut description = if stream.is_table {
            json!({"StreamArn": stream.arn(), "StreamStatus": status, "TableName": stream.name,
        "CreationRequestDateTime": seconds(stream.created), "LastEvaluatedShardId": last})
        } else {
            stream.summary()
        };
        description["Shards"] = shards.into();
        description["HasMoreShards"] = last.is_some().into();
        Ok(json!({"StreamDescription": description}))
    }
}

impl Stream {
    pub fn summary(&self) -> Value {
        json!({
            "StreamName": self.name, "StreamARN": self.arn(), "StreamStatus": "ACTIVE",
            "RetentionPeriodHours": RETENTION_HOURS,
            "StreamCreationTimestamp": seconds(self.created), "EnhancedMonitoring": [],
            "OpenShardCount": self.open_shards().len(),
        })
    }

    /// One page of shards, and the last one's id if more follow.
    fn listing(&self, after: Option<String>, limit: usize) -> (Vec<Value>, Option<String>) {
        let listed: Vec<_> =
            self.shards.iter().filter(|shard| shard.is_listed && Some(&shard.id) > after.as_ref()).collect();
        let describe = |shard: &&Shard| {
            let numbers = json!({"StartingSequenceNumber": self.sequence(shard.first), "EndingSequenceNumber": shard.last.map(|last| self.sequence(last))});
            json!({"ShardId": shard.id, "ParentShardId": shard.parents.first(), "AdjacentParentShardId": shard.parents.get(1),
                "HashKeyRange": (!self.is_table).then(|| shard.hash_key_range()), "SequenceNumberRange": numbers})
        };
        (
            listed.iter().take(limit).map(describe).collect(),
            (listed.len() > limit).then(|| listed[limit - 1].id.clone()),
        )
    }

    pub fn put_record(&mut self, request: &Request) -> Answer {
        let data = base64_simd::STANDARD.decode_to_vec(request.required::<String>("Data")?);
        let data = data.map_err(|_| Refusal::new("SerializationException", "Data is not base64"))?;
        let shard = hash_key(request, "ExplicitHashKey")?.map(|hash| self.open_shard_of(hash)).transpose()?;
        let (shard, sequence) = self.put(shard, Some(&request.required::<String>("PartitionKey")?), &data, now())?;
        Ok(json!({"ShardId": shard, "SequenceNumber": sequence}))
    }

    pub fn put_records(&mut self, request: &Request) -> Answer {
        let records: Vec<Request> = request.required("Records")?;
        if !(1..=MOST_PUT_RECORDS).contains(&records.len()) {
            return Err(Refusal::new(
                "ValidationException",
                format!("Records must have 1 to {MOST_PUT_RECORDS} members"),
            ));
        }
        let results = records.iter().map(|record| self.put_record(record)).collect::<Answer<Vec<_>>>()?;
        Ok(json!({"FailedRecordCount": 0, "Records": results}))
    }

    pub fn split_shard(&mut self, request: &Request) -> Answer {
        let at = hash_key(request, "NewStartingHashKey")?
            .ok_or_else(|| Refusal::invalid("NewStartingHashKey is required"))?;
        self.split(self.find(&request.required::<String>("ShardToSplit")?)?, Some(at)).map(|()| json!({}))
    }

    pub fn update_shard_count(&mut self, request: &Request) -> Answer {
        let target: usize = request.required("TargetShardCount")?;
        if request.required::<String>("ScalingType")? != "UNIFORM_SCALING" {
            return Err(Refusal::new("ValidationException", "ScalingType must be UNIFORM_SCALING"));
        }
        let current = self.open_shards().len();
        if !(current.div_ceil(2)..=MOST_SHARDS.min(2 * current)).contains(&target) {
            return Err(Refusal::new(
                "LimitExceededException",
                format!("TargetShardCount must be from half to double the {current} open shards"),
            ));
        }
        self.rescale(target)?;
        Ok(
            json!({"StreamName": self.name, "StreamARN": self.arn(), "CurrentShardCount": current, "TargetShardCount": target}),
        )
    }

    pub fn merge_shards(&mut self, request: &Request) -> Answer {
        let find = |name| self.find(&request.required::<String>(name)?);
        self.merge(&[find("ShardToMerge")?, find("AdjacentShardToMerge")?]).map(|()| json!({}))
    }
}

impl Shard {
    pub fn hash_key_range(&self) -> Value {
        json!({"StartingHashKey": self.range.start().to_string(), "EndingHashKey": self.range.end().to_string()})
    }
}

fn hash_key(request: &Request, name: &str) -> Answer<Option<u128>> {
    request
        .optional::<String>(name)?
        .map(|text| text.parse().map_err(|_| Refusal::invalid(format!("{name} is not a hash key"))))
        .transpose()
}
