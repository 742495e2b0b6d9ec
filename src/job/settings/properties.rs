//! The properties file of KCL's MultiLangDaemon, as settings.

use std::collections::BTreeMap;
use std::path::Path;

use java_properties::PropertiesIter;
use serde_json::{Value, json};

use super::kcl_keys::{PROVIDER_PREFIXES, Treatment, treatment_of};
use crate::sinks::Endpoint;
use crate::source::aws::StreamName;
use crate::util::text::printable;
use crate::util::{Error, Result, time};

/// With one of these and no `retrievalMode`, KCL polls.
const POLLING_KEYS: [&str; 2] = ["retryGetRecordsInSeconds", "maxGetRecordsThreadPool"];
/// So it does with one of these, for which 0 means that it is not set.
const POLLING_NUMBERS: [&str; 3] =
    ["maxRecords", "idleTimeBetweenReadsInMillis", "millisBehindLatestThresholdForReducedTps"];
/// A quiet subscription has an event about this often.
const FAN_OUT_IDLE_MILLIS: u64 = 5000;
const USUAL_IDLE_MILLIS: u64 = 1500;
const SHORTEST_IDLE_MILLIS: u64 = 200;

/// What the file says that is no key of our settings.
pub(crate) struct Application {
    pub name: String,
    lease_table: String,
    /// The stream's.
    pub region: Option<String>,
    pub kinesis_endpoint: Option<String>,
    /// The key that names a Java credentials provider other than the default chain.
    foreign_provider_key: Option<&'static str>,
}

impl Application {
    /// The region for all but the stream, such as the state's bucket. The file's serves where no variable gives one.
    pub fn own_region(&self) -> Option<String> {
        let mut given = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().flat_map(std::env::var);
        given.find(|region| !region.is_empty()).or(self.region.clone())
    }

    /// For a run that names no identity of its own. A provider's arguments may be secrets, so no value is shown.
    pub fn require_default_credentials(&self) -> Result<()> {
        let Some(key) = self.foreign_provider_key else { return Ok(()) };
        let problem = "names a Java provider that shardmux cannot run, and the default chain may be another identity";
        let advice = "pass --profile, set source.role_arn, or write DefaultCredentialsProvider";
        Err(Error::setting(key, format_args!("{problem}; {advice}")))
    }

    pub fn import_advice(&self) -> String {
        let scan = format!("aws dynamodb scan --table-name {} --consistent-read", self.lease_table.escape_debug());
        format!("to go on from KCL's checkpoints, save `{scan}` and give it to `shardmux state import`")
    }
}

/// The keys are in lower case, since files in use spell them in many ways.
struct Properties<'a> {
    path: &'a Path,
    values: BTreeMap<String, String>,
}

/// A null in the settings means that the file does not give that key.
pub(crate) fn read(path: &Path, text: &str, is_for_client: bool) -> Result<(Value, Application)> {
    let properties = Properties::parse(path, text)?;
    properties.check_keys()?;
    let name = properties.required("applicationName")?;
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)) {
        return Err(properties.refuse("applicationName", "may hold only letters, digits, _ . and -"));
    }
    let region = properties.get("kinesisClient.region").or(properties.get("regionName"));
    let is_region =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    if let Some(name) = region.filter(|name| !is_region(name)) {
        return Err(properties.refuse("regionName", format_args!("{name:?} is not a region such as eu-west-1")));
    }
    let application = Application {
        name: name.into(),
        lease_table: properties.get("tableName").unwrap_or(name).into(),
        region: region.map(Into::into),
        foreign_provider_key: properties.foreign_provider_key(),
        kinesis_endpoint: properties.kinesis_endpoint()?,
    };
    let mut sink = match properties.get("executableName") {
        Some(command) if !is_for_client => json!({
            "type": "kcl",
            "command": command.split_whitespace().collect::<Vec<_>>(),
            "timeout": properties.positive("timeoutInSeconds")?.map(|seconds| format!("{seconds}s")),
        }),
        // The processors are classes in the JVM that starts us.
        _ => json!({"type": "client", "mode": "checkpoints"}),
    };
    let consumer = properties.consumer(name)?;
    let idle_millis = match consumer {
        Some(_) => FAN_OUT_IDLE_MILLIS,
        None => properties.positive("idleTimeBetweenReadsInMillis")?.unwrap_or(USUAL_IDLE_MILLIS),
    };
    let idle_time = format!("{}ms", idle_millis.max(SHORTEST_IDLE_MILLIS));
    if properties.flag("callProcessRecordsEvenForEmptyRecordList")? {
        sink["empty_batch_interval"] = idle_time.clone().into();
    }
    let settings = json!({
        "drain_timeout": properties.positive("shutdownGraceMillis")?.map(|millis| format!("{millis}ms")),
        "source": {
            "streams": properties.stream()?.map(|stream| [stream]),
            "from": properties.start()?,
            "consumer": consumer,
            "max_records": properties.positive("maxRecords")?,
            "poll_interval": consumer.is_none().then_some(&idle_time),
        },
        "sink": sink,
    });

    Ok((settings, application))
}

/// Java skips a comment unread, but the parser would take the `\u` of `C:\users` for an escape. Lines keep their numbers.
fn without_comments(text: &str) -> String {
    let mut is_continued = false;
    let mut kept = String::new();
    for line in text.replace("\r\n", "\n").split(['\n', '\r']) {
        if is_continued || !line.trim_start().starts_with(['#', '!']) {
            is_continued = line.chars().rev().take_while(|last| *last == '\\').count() % 2 == 1;
            kept.push_str(line);
        }
        kept.push('\n');
    }
    kept
}

impl<'a> Properties<'a> {
    fn parse(path: &'a Path, text: &str) -> Result<Self> {
        let mut values = BTreeMap::new();
        // As in Java, the last of two lines with one key counts.
        let keep = |key: String, value: String| drop(values.insert(key.trim().to_lowercase(), value.trim().to_owned()));
        let text = without_comments(text);
        let parsed = PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8).read_into(keep);
        parsed.map_err(|cause| {
            Error::setting(&path.display().to_string(), format_args!("is not a properties file: {cause}"))
        })?;
        Ok(Self { path, values })
    }

    fn refuse(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::setting(&format!("{}: {key}", self.path.display()), problem)
    }

    fn get(&self, key: &str) -> Option<&str> {
        let key = key.to_lowercase();
        let value = self.values.get(&key).or_else(|| self.values.get(&format!("pollingconfig.{key}")));
        value.map(String::as_str).filter(|value| !value.is_empty())
    }

    fn required(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| self.refuse(key, "is missing; is this the file of a KCL application?"))
    }

    fn number(&self, key: &str) -> Result<Option<u64>> {
        let parse =
            |text: &str| text.parse().map_err(|_| self.refuse(key, format_args!("{text:?} is not a whole number")));
        self.get(key).map(parse).transpose()
    }

    /// To KCL, 0 is the same as no value.
    fn positive(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.number(key)?.filter(|number| *number > 0))
    }

    /// The words are those of the library that KCL reads its file with.
    fn flag(&self, key: &str) -> Result<bool> {
        match self.get(key).unwrap_or("false").to_lowercase().as_str() {
            "true" | "yes" | "y" | "on" | "1" => Ok(true),
            "false" | "no" | "n" | "off" | "0" => Ok(false),
            other => Err(self.refuse(key, format_args!("{other:?} is neither true nor false"))),
        }
    }

    fn kinesis_endpoint(&self) -> Result<Option<String>> {
        let Some(given) = self.get("kinesisClient.endpointOverride").or(self.get("kinesisEndpoint")) else {
            return Ok(None);
        };
        // KCL 1.x takes a bare host.
        let url = if given.contains("://") { given.into() } else { format!("https://{given}") };
        Endpoint::parse("kinesisEndpoint", &url)?;
        Ok(Some(url))
    }

    /// KCL takes only the name from an ARN, and AWS's samples come with one that is made up.
    fn stream(&self) -> Result<Option<String>> {
        let Some(arn) = self.get("streamArn") else { return Ok(self.get("streamName").map(Into::into)) };
        let name = StreamName::parse(arn).map_err(|_| self.refuse("streamArn", "is not the ARN of a stream"))?.name;
        if let Some(other) = self.get("streamName").filter(|other| *other != name) {
            tracing::warn!("streamArn names stream {name:?}, which wins over streamName {other:?}, as it does in KCL");
        }
        Ok(Some(name))
    }

    fn start(&self) -> Result<String> {
        const KEY: &str = "initialPositionInStream";
        let of_kcl_1 = self.number("timestampAtInitialPositionInStream")?;
        if let Some(seconds) = self.number("initialPositionInStreamExtended")?.or(of_kcl_1) {
            return Ok(time::format(i64::try_from(seconds).unwrap_or(i64::MAX).saturating_mul(1000)));
        }
        match self.get(KEY).unwrap_or("LATEST").to_uppercase().as_str() {
            "LATEST" => Ok("latest".into()),
            "TRIM_HORIZON" => Ok("trim-horizon".into()),
            "AT_TIMESTAMP" => Err(self.refuse(KEY, "needs initialPositionInStreamExtended, in epoch seconds")),
            other => Err(self.refuse(KEY, format_args!("{other:?} is neither LATEST nor TRIM_HORIZON"))),
        }
    }

    /// The fan-out consumer, or none for polling.
    fn consumer(&self, application: &'a str) -> Result<Option<&str>> {
        let polls = match self.get("retrievalMode").unwrap_or("DEFAULT").to_uppercase().as_str() {
            "POLLING" => true,
            "FANOUT" => false,
            "DEFAULT" => {
                POLLING_KEYS.iter().any(|key| self.get(key).is_some())
                    || POLLING_NUMBERS.iter().any(|key| self.get(key).is_some_and(|number| number != "0"))
            }
            other => {
                return Err(self.refuse("retrievalMode", format_args!("{other:?} is not FANOUT, POLLING or DEFAULT")));
            }
        };
        let named = self.get("fanoutConfig.consumerArn").or(self.get("fanoutConfig.consumerName"));
        Ok((!polls).then(|| named.unwrap_or(application)))
    }

    /// The provider for Kinesis wins over the one for all services.
    fn foreign_provider_key(&self) -> Option<&'static str> {
        let is_default = |class: &str| {
            ["DefaultCredentialsProvider", "DefaultAWSCredentialsProviderChain"]
                .iter()
                .any(|name| class.ends_with(name))
        };
        let are_default = |classes: &str| classes.split(',').all(|class| is_default(class.trim()));
        for prefix in PROVIDER_PREFIXES {
            // Beside the class there may be its arguments, such as a profile's name.
            let mut given = self.values.iter().filter(|(key, _)| key.starts_with(&prefix.to_lowercase())).peekable();
            if given.peek().is_some() {
                return (!given.all(|(_, value)| are_default(value))).then_some(prefix);
            }
        }
        (!are_default(self.get("AwsCredentialsProvider")?)).then_some("AwsCredentialsProvider")
    }

    fn check_keys(&self) -> Result<()> {
        let mut unknown = Vec::new();
        for key in self.values.keys() {
            match treatment_of(key) {
                Treatment::Honoured | Treatment::Harmless => {}
                Treatment::Unknown => unknown.push(printable(key)),
                Treatment::Refused => {
                    let problem = "is an option of Java's SDK that shardmux cannot follow";
                    let advice = "remove it, and use a variable such as AWS_USE_FIPS_ENDPOINT or HTTPS_PROXY";
                    return Err(self.refuse(&printable(key), format_args!("{problem}; {advice}")));
                }
            }
        }
        if !unknown.is_empty() {
            tracing::warn!("as in KCL, keys that it does not know are ignored: {}", unknown.join(", "));
        }
        if self.get("maxLeasesForWorker").is_some() {
            tracing::warn!("maxLeasesForWorker is ignored: subtask.parallelism decides how shards are shared");
        }
        Ok(())
    }
}
