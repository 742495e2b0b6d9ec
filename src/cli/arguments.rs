//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};

use super::logging::LogFormat;

const EXAMPLES: &str = "\
Examples:
  shardmux demo
  shardmux tail orders --from 10m --limit 20
  shardmux run --stream orders --sink http://127.0.0.1:8080/in --format json
  shardmux status --config job.toml --watch

Settings come from --config, then from variables such as
SHARDMUX_SOURCE__POLL_INTERVAL, then from flags.

Exit codes: 0 clean, 1 failed, 2 bad flags or settings, 3 replaced, 4 records
may be lost or the stream was recreated, 5 a signal stopped it before its goal.";

const RUN_EXAMPLES: &str = "\
Examples:
  shardmux run --stream orders --sink http://127.0.0.1:8080/in --format json
  shardmux run --stream orders --from 2h --until-caught-up --sink archive:lake
  shardmux run --config job.toml --subtask-index any --parallelism 8";

const SCALING: &str = "Scaling";
const PAYLOADS: &str = "Ranges, decoding and filters";
const AWS: &str = "AWS and logs";

/// Delivers an Amazon Kinesis stream to your service, program or table. It keeps each key in order and loses nothing.
#[derive(Debug, Parser)]
#[command(name = "shardmux", version, after_help = EXAMPLES, max_term_width = 80)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Args)]

pub(crate) struct Common {
    /// A .toml or .json settings file, or a KCL application's .properties
    #[arg(long, short, global = true, value_name = "FILE", display_order = 0)]
    pub config: Option<PathBuf>,
    /// The job's state: a folder or s3://bucket/prefix [default: ./shardmux-state]
    #[arg(long, global = true, value_name = "PLACE", display_order = 50)]
    pub state: Option<String>,
    /// The AWS region
    #[arg(long, global = true, help_heading = AWS)]
    pub region: Option<String>,
    /// The AWS profile
    #[arg(long, global = true, help_heading = AWS)]
    pub profile: Option<String>,
    /// The endpoint for all AWS calls, such as LocalStack's
    #[arg(long, global = true, value_name = "URL", help_heading = AWS)]
    pub endpoint_url: Option<String>,
    /// How logs are written to stderr; RUST_LOG sets their level
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        env = "SHARDMUX_LOG_FORMAT",
        ignore_case = true, help_heading = AWS)]
    pub log_format: LogFormat,
}

#[derive(Debug, Default, Args)]
pub(crate) struct Streams {
    /// A stream's name or ARN; repeat it for several
    #[arg(long = "stream", value_name = "STREAM")]
    pub names: Vec<String>,
}

#[derive(Debug, Default, Args)]
pub(crate) struct Payloads {
    /// Deliver only what arrived before this date, time or duration ago, and then exit
    #[arg(long, value_name = "TIME", help_heading = PAYLOADS)]
    pub until: Option<String>,
    /// gzip, zlib, zstd, json-values or cloudwatch-logs; repeat it for several steps
    #[arg(long, value_name = "STEP", value_delimiter = ',', help_heading = PAYLOADS)]
    pub decode: Vec<String>,
    /// A Lambda filter pattern, such as '{"data": {"state": ["paid"]}}'; repeat it for alternatives
    #[arg(long, value_name = "PATTERN", help_heading = PAYLOADS)]
    pub filter: Vec<String>,
}

#[derive(Debug, Default, Args)]
pub(crate) struct JobFlags {
    #[command(flatten)]
    pub streams: Streams,
    /// Where a new job starts: trim-horizon, latest, a date, a time, or a duration ago [default: trim-horizon]
    #[arg(long, value_name = "POSITION")]
    pub from: Option<String>,
    /// stdout, null, file:PATH, archive:FOLDER, s3://bucket/prefix, iceberg:LOCATION, or an HTTP or PostgreSQL URL [default: stdout]
    #[arg(long)]
    pub sink: Option<String>,
    /// The table, for PostgreSQL or an Iceberg catalog
    #[arg(long)]
    pub table: Option<String>,
    #[command(flatten)]
    pub delivery: DeliveryFlags,
    /// Read by enhanced fan-out under this name or ARN
    #[arg(long, help_heading = SCALING)]
    pub consumer: Option<String>,
    /// This subtask's index, from 0, auto for the Kubernetes ordinal, or any to join a fleet
    #[arg(long, value_name = "INDEX", allow_negative_numbers = true, help_heading = SCALING)]
    pub subtask_index: Option<String>,
    /// The number of subtasks in the job [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = SCALING)]
    pub parallelism: Option<String>,
    /// Serve the job's page, health and metrics on this address
    #[arg(long, value_name = "ADDRESS")]
    pub admin: Option<String>,
    #[command(flatten)]
    pub payloads: Payloads,
}

#[derive(Debug, Default, Args)]
pub(crate) struct DeliveryFlags {
    /// dmux or json for an HTTP sink; json, raw or parquet for an archive
    #[arg(long)]
    pub format: Option<String>,
    /// How many calls of the sink may run at once [default: depends on the sink]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub workers: Option<String>,
    /// The most records in one call of the sink [default: depends on the sink]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub batch_size: Option<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run one subtask, or one member of a fleet
    #[command(after_help = RUN_EXAMPLES)]
    Run {
        #[command(flatten)]
        job: JobFlags,
        /// Exit once all that arrived before the start is delivered
        #[arg(long)]
        until_caught_up: bool,
        /// Read beside a job and keep no position, as tail does
        #[arg(long, conflicts_with = "state")]
        no_state: bool,
    },
    /// Show the real pipeline on an embedded Kinesis endpoint; needs no account
    #[command(after_help = "Examples:\n  shardmux demo\n  shardmux demo --serve --port 4567")]
    Demo {
        /// Keep the endpoint, a producer and a job with its page up, to try other commands against
        #[arg(long)]
        serve: bool,
        /// The loopback port for --serve [default: a free one]
        #[arg(long, requires = "serve")]
        port: Option<u16>,
    },
    /// Serve an empty embedded Kinesis endpoint for your tests: prints its URL, and ends when stdin is closed
    #[command(after_help = "Example:\n  shardmux local-kinesis --port 4567")]
    LocalKinesis {
        /// The loopback port [default: a free one]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Print a stream's records, keeping no state
    #[command(after_help = "Examples:\n  shardmux tail orders\n  shardmux tail orders --from trim-horizon -n 10 --raw")]
    Tail(Tail),
    /// Sample a stream, and print its columns as settings or as a CREATE TABLE
    #[command(after_help = "Examples:\n  shardmux schema orders\n  shardmux schema orders --sql | psql \"$DATABASE\"")]
    Schema(Schema),
    /// Try the settings, credentials, streams, state store and sink, without reading a record
    #[command(after_help = "Example:\n  shardmux check --config job.toml --parallelism 3")]
    Check(JobFlags),
    /// Show the whole job: each shard's owner, lag, and why it is not moving
    #[command(
        after_help = "Examples:\n  shardmux status --config job.toml --watch\n  shardmux status --state s3://bucket/job --web 127.0.0.1:9200"
    )]
    Status(Status),
    /// Show, reset or import the job's positions, or switch its sink
    #[command(subcommand)]
    State(StateCommand),
    /// List, replay, skip or drop parked records
    #[command(subcommand)]
    Sideline(SidelineCommand),
    /// Manage the enhanced fan-out consumer
    #[command(subcommand)]
    Consumer(ConsumerCommand),
    /// Test shardmux on your own AWS account, with a stream that it creates and removes; asks first
    #[command(after_help = "Example:\n  shardmux self-test --state s3://my-bucket/tmp")]
    SelfTest {
        /// Where the report goes
        #[arg(long, value_name = "FILE", default_value = "shardmux-self-test.txt")]
        report: PathBuf,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(shardmux completions bash)")]
    Completions {
        /// The shell to write them for
        shell: clap_complete::Shell,
    },
    /// Print the JSON Schema of the settings file, for editors
    SettingsSchema,
}

#[derive(Debug, Args)]
pub(crate) struct Status {
    #[command(flatten)]
    pub streams: Streams,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Show every shard, and not only the worst
    #[arg(long)]
    pub all: bool,
    /// Refresh every two seconds
    #[arg(long)]
    pub watch: bool,
    /// Exit with 1 if the job has a problem
    #[arg(long, conflicts_with = "watch")]
    pub check: bool,
    /// Serve the job's page on this address, such as 127.0.0.1:9200
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["json", "watch", "check"])]
    pub web: Option<String>,
}

#[derive(Debug, Args)]
pub(crate) struct Tail {
    /// The stream's name or ARN
    pub stream: String,
    /// latest, trim-horizon, a date, a time, or a duration ago such as 10m
    #[arg(long, value_name = "POSITION", default_value = "latest")]
    pub from: String,
    /// Exit after this many records
    #[arg(long, short = 'n', value_name = "N", visible_alias = "count")]
    pub limit: Option<usize>,
    /// Print only each record's data, not a JSON line
    #[arg(long)]
    pub raw: bool,
    /// Print only the records of this partition key; repeat it for several
    #[arg(long = "key", value_name = "KEY", allow_hyphen_values = true)]
    pub keys: Vec<String>,
    #[command(flatten)]
    pub payloads: Payloads,
    /// Exit once all that arrived before the start is printed
    #[arg(long)]
    pub until_caught_up: bool,
}

#[derive(Debug, Args)]
pub(crate) struct Schema {
    /// The stream's name or ARN
    pub stream: String,
    /// Print a CREATE TABLE for PostgreSQL
    #[arg(long)]
    pub sql: bool,
    /// The table's name [default: the stream's]
    #[arg(long, requires = "sql")]
    pub table: Option<String>,
    /// trim-horizon, a date, a time, or a duration ago such as 10m
    #[arg(long, value_name = "POSITION", default_value = "trim-horizon")]
    pub from: String,
    /// The most records to look at
    #[arg(long, short = 'n', value_name = "N", default_value = "10000")]
    pub limit: usize,
    #[command(flatten)]
    pub payloads: Payloads,
}

#[derive(Debug, Subcommand)]
pub(crate) enum StateCommand {
    /// Show the merged snapshot
    #[command(after_help = "Example:\n  shardmux state show --state s3://bucket/job --json > positions.json")]
    Show {
        /// Print one JSON object, which `state import` reads
        #[arg(long)]
        json: bool,
    },
    /// Rewind or skip, as a new generation; running subtasks exit with 3
    #[command(after_help = "Example:\n  shardmux state reset --config job.toml --stream orders --to 2h")]
    Reset {
        /// trim-horizon, latest, a date, a time, or a duration ago
        #[arg(long, value_name = "POSITION")]
        to: String,
        /// Reset this stream only; repeat it for several
        #[arg(long = "stream", value_name = "STREAM")]
        streams: Vec<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Make the settings' sink the job's destination, from the present positions
    #[command(after_help = "Example:\n  shardmux state switch-sink --state ./state --sink http://127.0.0.1:8080/in")]
    SwitchSink {
        /// stdout, null, file:PATH, archive:FOLDER, s3://bucket/prefix, iceberg:LOCATION, or an HTTP or PostgreSQL URL [default: the sink in the settings]
        #[arg(long)]
        sink: Option<String>,
        /// The table, for PostgreSQL or an Iceberg catalog
        #[arg(long)]
        table: Option<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Start a new generation from `state show --json`, or from `aws dynamodb scan` of a KCL lease table
    #[command(
        after_help = "Example:\n  aws dynamodb scan --table-name my-kcl-app > leases.json\n  shardmux state import leases.json --stream orders"
    )]
    Import {
        /// The JSON file
        file: PathBuf,
        #[command(flatten)]
        streams: Streams,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Subcommand)]
pub(crate) enum SidelineCommand {
    /// List the parked keys, or with --key or --json their records
    #[command(after_help = "Example:\n  shardmux sideline list --config job.toml --key order-17 --json")]
    List {
        /// Show this key's records, oldest first
        #[arg(long, allow_hyphen_values = true)]
        key: Option<String>,
        /// Print a record line for each, with its error
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        sink: SinkFlags,
    },
    /// Send parked records to the sink in order, and hand their keys back
    #[command(after_help = "Example:\n  shardmux sideline replay --config job.toml --key order-17")]
    Replay {
        #[command(flatten)]
        keys: Keys,
        #[command(flatten)]
        sink: SinkFlags,
    },
    /// Print a key's first parked record and discard it, so that the rest can be replayed
    #[command(after_help = "Example:\n  shardmux sideline skip --config job.toml --key order-17")]
    Skip {
        /// The key
        #[arg(long, allow_hyphen_values = true)]
        key: String,
        /// Its stream, if the key is parked in several
        #[arg(long)]
        stream: Option<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        sink: SinkFlags,
    },
    /// Discard parked records, and hand their keys back
    #[command(after_help = "Example:\n  shardmux sideline drop --config job.toml --key order-17")]
    Drop {
        #[command(flatten)]
        keys: Keys,
        #[command(flatten)]
        sink: SinkFlags,
    },
}

#[derive(Debug, Args)]
pub(crate) struct SinkFlags {
    /// stdout, null, file:PATH, or an HTTP or PostgreSQL URL [default: the sink in the settings]
    #[arg(long)]
    pub sink: Option<String>,
    /// The table, for PostgreSQL or an Iceberg catalog
    #[arg(long)]
    pub table: Option<String>,
    #[command(flatten)]
    pub delivery: DeliveryFlags,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub(crate) struct Keys {
    /// This key
    #[arg(long, group = "which", allow_hyphen_values = true)]
    pub key: Option<String>,
    /// All keys, and the records without one
    #[arg(long, group = "which")]
    pub all: bool,
    /// Only in this stream
    #[arg(long)]
    pub stream: Option<String>,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum ConsumerCommand {
    /// Remove the consumer from each stream, which ends its hourly charge
    #[command(after_help = "Example:\n  shardmux consumer deregister --stream orders --consumer billing")]
    Deregister {
        #[command(flatten)]
        streams: Streams,
        /// The consumer's name or ARN [default: source.consumer]
        #[arg(long)]
        consumer: Option<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}
