//! `metrics.cloudwatch`: a few figures each minute, by PutMetricData.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use aws_config::SdkConfig;
use aws_sigv4::http_request::SignableBody;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{MissedTickBehavior, interval_at, timeout};

use super::status::{JobView, OwnStatus, ShardStatus};
use crate::dmux::Stats;
use crate::fetcher::FetcherHandle;
use crate::sink::aws::{Signer, configured_endpoint, regional_endpoint, tls_config};
use crate::sinks::Endpoint;
use crate::sinks::connector::{Connector, Proxy, connector};
use crate::util::{Error, Result, WarningLimit, time};

const INTERVAL: Duration = Duration::from_mins(1);
/// By then the first reads have shown the lag.
const FIRST_AFTER: Duration = Duration::from_secs(10);
const TIME_LIMIT: Duration = Duration::from_secs(10);
const LONGEST_NAMESPACE: usize = 255;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MetricsSettings {
    /// The CloudWatch namespace that the job's metrics go to.
    pub cloudwatch: Option<String>,
}

impl MetricsSettings {
    pub fn check(&self) -> Result<()> {
        let Some(namespace) = &self.cloudwatch else { return Ok(()) };
        let is_allowed = |character: char| character.is_ascii_alphanumeric() || ".-_/#: ".contains(character);
        let problem = if namespace.starts_with("AWS/") {
            "must not begin with AWS/, which AWS keeps for itself"
        } else if namespace.trim().is_empty()
            || namespace.len() > LONGEST_NAMESPACE
            || !namespace.chars().all(is_allowed)
        {
            "must be a namespace such as \"shardmux/billing\": up to 255 letters, digits, spaces and . - _ / # :"
        } else {
            return Ok(());
        };
        Err(Error::setting("metrics.cloudwatch", problem))
    }
}

struct Datum {
    name: &'static str,
    unit: &'static str,
    value: f64,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    records: u64,
    failures: u64,
}

pub(super) struct CloudWatch {
    namespace: String,
    uri: Uri,
    client: Client<Connector, Full<Bytes>>,
    signer: Signer,
}

impl CloudWatch {
    pub fn new(namespace: &str, aws: &SdkConfig) -> Result<Self> {
        let region = aws.region().ok_or_else(Error::no_region)?.as_ref();
        let url =
            configured_endpoint("CloudWatch", aws).unwrap_or_else(|| regional_endpoint("monitoring", region, aws));
        let endpoint = Endpoint::parse("the endpoint of CloudWatch", &url)?;
        let uri = endpoint.url().parse().map_err(|cause| Error::setting("metrics.cloudwatch", cause))?;
        let connector = connector(tls_config(endpoint.is_https())?, Proxy::from_variables(&uri), TIME_LIMIT);
        Ok(Self {
            namespace: namespace.into(),
            // A connection that was idle for a minute may be closed just as it is used.
            client: Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector),
            signer: Signer::new("monitoring", None, aws)?,
            uri,
        })
    }

    /// It never ends, and a failure only warns, since delivery must not depend on metrics.
    pub async fn publish(self, mut view: JobView, fetcher: FetcherHandle, stats: Arc<Stats>) {
        let warnings = WarningLimit::default();
        let mut minutes = interval_at(time::after(FIRST_AFTER), INTERVAL);
        minutes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut sent = Totals::default();
        loop {
            minutes.tick().await;
            let mut data = gauges(&mut view, &fetcher, &stats).await;
            let totals = Totals {
                records: fetcher.health.counters.records.load(Relaxed),
                failures: stats.retries.load(Relaxed) + fetcher.health.counters.read_errors.load(Relaxed),
            };
            data.push(Datum { name: "Records", unit: "Count", value: (totals.records - sent.records) as f64 });
            data.push(Datum { name: "Failures", unit: "Count", value: (totals.failures - sent.failures) as f64 });
            match timeout(TIME_LIMIT, self.put(&data)).await.context("no answer").flatten() {
                Ok(()) => sent = totals,
                Err(error) => warnings.warn(format_args!("metrics.cloudwatch: the metrics were not sent: {error:#}")),
            }
        }
    }

    async fn put(&self, data: &[Datum]) -> anyhow::Result<()> {
        let namespace = utf8_percent_encode(&self.namespace, NON_ALPHANUMERIC);
        let mut form = format!("Action=PutMetricData&Version=2010-08-01&Namespace={namespace}");
        for (Datum { name, unit, value }, number) in data.iter().zip(1..) {
            let member = format!("MetricData.member.{number}");
            write!(form, "&{member}.MetricName={name}&{member}.Unit={unit}&{member}.Value={value}")?;
        }
        let request = Request::post(&self.uri).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut request = request.body(Bytes::from(form))?;
        let signed = self.signer.sign(&mut request, |form| SignableBody::Bytes(form)).await;
        signed.map_err(|failure| anyhow::anyhow!("{failure}"))?;
        let status = self.client.request(request.map(Full::new)).await?.status().as_u16();
        if status == 403 {
            self.signer.invalidate_credentials();
        }
        // The body of a refused signature quotes the request, with its session token.
        ensure!(status != 403, "status 403; check the credentials, and allow cloudwatch:PutMetricData");
        ensure!(status == 200, "status {status}");
        Ok(())
    }
}

/// Of the whole job, so that the living report the dead. Without the store, they are this process's own.
async fn gauges(view: &mut JobView, fetcher: &FetcherHandle, stats: &Stats) -> Vec<Datum> {
    let parked_keys = stats.parked_keys.load(Relaxed) as usize;
    let reports = timeout(TIME_LIMIT, fetcher.reports()).await.ok().and_then(Result::ok).unwrap_or_default();
    let own = OwnStatus::new(&reports, parked_keys, fetcher.streams.clock.now());
    let (shards, problems, parked_keys) = match timeout(TIME_LIMIT, view.look()).await {
        Ok(Ok(job)) => (job.shards, job.problems.len().max(own.problems), job.parked_keys),
        _ => (own.shards, own.problems + 1, parked_keys),
    };
    let mut data = vec![
        Datum { name: "Problems", unit: "Count", value: problems as f64 },
        Datum { name: "ParkedKeys", unit: "Count", value: parked_keys as f64 },
        Datum { name: "UnsettledSeconds", unit: "Seconds", value: ShardStatus::oldest_unsettled_seconds(&shards) },
    ];
    data.extend(ShardStatus::highest_lag_seconds(&shards).map(|value| Datum {
        name: "LagSeconds",
        unit: "Seconds",
        value,
    }));
    data
}
