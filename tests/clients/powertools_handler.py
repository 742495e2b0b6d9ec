"""A handler on Powertools' batch processor. Its model refuses an event that lacks a field."""

import json

from aws_lambda_powertools.utilities.batch import (
    BatchProcessor,
    EventType,
    process_partial_response,
)
from aws_lambda_powertools.utilities.parser.models import KinesisDataStreamRecord

processor = BatchProcessor(EventType.KinesisDataStreams, model=KinesisDataStreamRecord)


def handle_record(record):
    pair = [record.kinesis.partitionKey, json.loads(record.kinesis.data)["n"]]
    if pair == ["k3", 7]:
        raise ValueError("out of stock")
    with open("journal", "a") as journal:
        journal.write(json.dumps({"record": pair}) + "\n")


def handle(event, context):
    return process_partial_response(event, handle_record, processor, context)
