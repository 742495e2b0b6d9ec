import java.net.URI;
import java.util.UUID;
import software.amazon.awssdk.auth.credentials.AwsBasicCredentials;
import software.amazon.awssdk.auth.credentials.StaticCredentialsProvider;
import software.amazon.awssdk.awscore.client.builder.AwsAsyncClientBuilder;
import software.amazon.awssdk.awscore.client.builder.AwsClientBuilder;
import software.amazon.awssdk.http.Protocol;
import software.amazon.awssdk.http.nio.netty.NettyNioAsyncHttpClient;
import software.amazon.awssdk.regions.Region;
import software.amazon.awssdk.services.cloudwatch.CloudWatchAsyncClient;
import software.amazon.awssdk.services.dynamodb.DynamoDbAsyncClient;
import software.amazon.awssdk.services.kinesis.KinesisAsyncClient;
import software.amazon.kinesis.common.ConfigsBuilder;
import software.amazon.kinesis.common.InitialPositionInStream;
import software.amazon.kinesis.common.InitialPositionInStreamExtended;
import software.amazon.kinesis.coordinator.Scheduler;
import software.amazon.kinesis.leases.LeaseManagementConfig;
import software.amazon.kinesis.metrics.NullMetricsFactory;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;
import software.amazon.kinesis.processor.SingleStreamTracker;
import software.amazon.kinesis.retrieval.polling.PollingConfig;

/** KCL's own scheduler on the stream "orders". It reaches only the endpoints in AWS_ENDPOINT_URL and DYNAMODB_URL. */
final class KclRunner {
    private KclRunner() {}

    static Scheduler scheduler(String application, ShardRecordProcessorFactory factory) {
        // The endpoints speak JSON over HTTP/1.1.
        System.setProperty("aws.cborEnabled", "false");
        KinesisAsyncClient kinesis = local(KinesisAsyncClient.builder(), "AWS_ENDPOINT_URL");
        ConfigsBuilder configs = new ConfigsBuilder(
                new SingleStreamTracker("orders", InitialPositionInStreamExtended.newInitialPosition(InitialPositionInStream.TRIM_HORIZON)),
                application,
                kinesis,
                local(DynamoDbAsyncClient.builder(), "DYNAMODB_URL"),
                local(CloudWatchAsyncClient.builder(), "DYNAMODB_URL"),
                UUID.randomUUID().toString(),
                factory);
        LeaseManagementConfig leases = configs.leaseManagementConfig();
        // Otherwise KCL asks the instance metadata address by itself.
        leases.workerUtilizationAwareAssignmentConfig().disableWorkerMetrics(true);
        return new Scheduler(
                configs.checkpointConfig(),
                configs.coordinatorConfig(),
                leases,
                configs.lifecycleConfig(),
                configs.metricsConfig().metricsFactory(new NullMetricsFactory()),
                configs.processorConfig(),
                configs.retrievalConfig().retrievalSpecificConfig(new PollingConfig("orders", kinesis).idleTimeBetweenReadsInMillis(250)));
    }

    private static <B extends AwsClientBuilder<B, C> & AwsAsyncClientBuilder<B, C>, C> C local(B builder, String variable) {
        return builder.endpointOverride(URI.create(System.getenv(variable)))
                .region(Region.US_EAST_1)
                .credentialsProvider(StaticCredentialsProvider.create(AwsBasicCredentials.create("test", "test")))
                .httpClientBuilder(NettyNioAsyncHttpClient.builder().protocol(Protocol.HTTP1_1).maxConcurrency(2000))
                .build();
    }
}
