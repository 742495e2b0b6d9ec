//! Every key of KCL's MultiLangDaemon, from 1.x to 3.x, by what shardmux does with it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    /// `properties.rs` turns it into a setting.
    Honoured,
    /// It changes neither which records a processor gets, nor from where.
    Harmless,
    /// It changes how Kinesis is reached, in a way that we cannot follow.
    Refused,
    Unknown,
}

const HONOURED: [&str; 24] = [
    "applicationName",
    "executableName",
    "streamName",
    "streamArn",
    "tableName",
    "regionName",
    "kinesisClient.region",
    "kinesisEndpoint",
    "kinesisClient.endpointOverride",
    "initialPositionInStream",
    "initialPositionInStreamExtended",
    "timestampAtInitialPositionInStream",
    "retrievalMode",
    "fanoutConfig.consumerArn",
    "fanoutConfig.consumerName",
    "maxRecords",
    "idleTimeBetweenReadsInMillis",
    "millisBehindLatestThresholdForReducedTps",
    "retryGetRecordsInSeconds",
    "maxGetRecordsThreadPool",
    "callProcessRecordsEvenForEmptyRecordList",
    "timeoutInSeconds",
    "shutdownGraceMillis",
    "AwsCredentialsProvider",
];

/// What the keys of a credentials provider for Kinesis begin with, the strongest first.
pub(crate) const PROVIDER_PREFIXES: [&str; 2] = ["kinesisClient.credentialsProvider", "kinesisCredentialsProvider"];

/// A key is harmless if it contains one of these.
const HARMLESS_PARTS: [&str; 41] = [
    // Leases, their tables, and how workers share them.
    "lease",
    "dynamoDb",
    "billingMode",
    "coordinatorState",
    "clientVersionConfig",
    "workerId",
    "workerUtilization",
    "failoverTime",
    "maxThroughputPerHost",
    "dampeningPercentage",
    "reBalanceThreshold",
    "allowThroughputOvershoot",
    "varianceBalancing",
    // Metrics and logs.
    "metric",
    "cloudWatch",
    "logWarningForTask",
    "processingLanguage",
    "userAgent",
    // How often shards are listed and calls are retried.
    "shardSync",
    "listShards",
    "parentShardPoll",
    "shardPrioritization",
    "ignoreUnexpectedChildShards",
    "taskBackoff",
    "schedulerInitialization",
    "maxInitializationAttempts",
    "fanoutConfig.maxDescribe",
    "fanoutConfig.registerStreamConsumerRetries",
    "fanoutConfig.retryBackoff",
    // Threads and caches of the JVM.
    "maxActiveThreads",
    "dataFetchingStrategy",
    "maxCacheSize",
    "maxCacheByteSize",
    "maxRecordsCount",
    "maxPendingProcessRecordsInput",
    "idleMillisBetweenCalls",
    "kinesisClient.httpClient",
    "kinesisClient.overrideConfiguration",
    "kinesisClient.asyncConfiguration",
    "kinesisClient.defaultsMode",
    // A checkpoint is always held against the records that were given.
    "validateSequenceNumberBeforeCheckpointing",
];

/// `key` is in lower case.
pub(crate) fn treatment_of(key: &str) -> Treatment {
    let plain = key.strip_prefix("pollingconfig.").unwrap_or(key);
    let is_provider = PROVIDER_PREFIXES.iter().any(|prefix| key.starts_with(&prefix.to_lowercase()));
    if is_provider || HONOURED.iter().any(|known| known.eq_ignore_ascii_case(plain)) {
        Treatment::Honoured
    } else if HARMLESS_PARTS.iter().any(|part| key.contains(&part.to_lowercase())) && !key.contains("proxy") {
        Treatment::Harmless
    } else if key.starts_with("kinesisclient.") || key.starts_with("awscredentialsprovider.") {
        Treatment::Refused
    } else {
        Treatment::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_the_daemon_is_known() {
        let harmless = "workerId workerIdentifier metricsEnabledDimensions AwsCredentialsProviderDynamoDB \
            AwsCredentialsProviderCloudWatch dynamoDBEndpoint failoverTimeMillis leaseAssignmentIntervalMillis \
            enablePriorityLeaseAssignment leaseTableDeletionProtectionEnabled leaseTablePitrEnabled \
            shardSyncIntervalMillis cleanupLeasesUponShardCompletion ignoreUnexpectedChildShards maxLeasesForWorker \
            maxLeasesToStealAtOneTime initialLeaseTableReadCapacity maxLeaseRenewalThreads \
            listShardsBackoffTimeInMillis maxListShardsRetryAttempts parentShardPollIntervalMillis shardPrioritization \
            skipShardSyncAtWorkerInitializationIfLeasesExist schedulerInitializationBackoffTimeMillis \
            clientVersionConfig taskBackoffTimeMillis metricsBufferTimeMillis metricsMaxQueueSize metricsLevel \
            logWarningForTaskAfterMillis validateSequenceNumberBeforeCheckpointing gracefulLeaseHandoffTimeoutMillis \
            isGracefulLeaseHandoffEnabled inMemoryWorkerMetricsCaptureFrequencyMillis workerMetricsReporterFreqInMillis \
            noOfPersistedMetricsPerWorkerMetrics disableWorkerMetrics maxThroughputPerHostKBps dampeningPercentage \
            reBalanceThresholdPercentage allowThroughputOvershoot varianceBalancingFrequency workerMetricsEMAAlpha \
            staleWorkerMetricsEntryCleanupDuration workerMetricsTableName coordinatorStateTableName \
            processingLanguage maxActiveThreads dynamoDbClient.region cloudWatchCredentialsProvider.class \
            fanoutConfig.maxDescribeStreamSummaryRetries fanoutConfig.maxDescribeStreamConsumerRetries \
            fanoutConfig.registerStreamConsumerRetries fanoutConfig.retryBackoffMillis";
        for key in harmless.split_whitespace() {
            assert_eq!(treatment_of(&key.to_lowercase()), Treatment::Harmless, "{key}");
        }
        assert_eq!(treatment_of("pollingconfig.maxrecords"), Treatment::Honoured);
        assert_eq!(treatment_of("kinesisclient.fipsenabled"), Treatment::Refused);
        assert_eq!(treatment_of("kinesisclient.httpclientbuilder.proxyconfiguration.host"), Treatment::Refused);
        assert_eq!(treatment_of("initialpositioninstrem"), Treatment::Unknown);
    }
}
