# LocalStack 4.14.0 needs no token. Its port is published on loopback only.
services:
  localstack:
    image: localstack/localstack:4.14.0
    ports:
      - "127.0.0.1:${LOCALSTACK_PORT:-14566}:4566"
    environment:
      SERVICES: kinesis,s3,dynamodb,dynamodbstreams
      KINESIS_LATENCY: "50"
      KINESIS_SHARD_LIMIT: "1000"
      DISABLE_EVENTS: "1"
      SKIP_SSL_CERT_DOWNLOAD: "1"
