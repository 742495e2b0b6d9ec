"""An ordinary KCL record processor. Nothing in it knows of shardmux."""

import json
import sys

from amazon_kclpy import kcl, messages
from amazon_kclpy.v3.processor import RecordProcessorBase


class Billing(RecordProcessorBase):
    def initialize(self, event: messages.InitializeInput) -> None:
        self.cents = 0

    def process_records(self, event: messages.ProcessRecordsInput) -> None:
        self.cents += sum(json.loads(record.binary_data)["cents"] for record in event.records)
        print(f"billed {self.cents} cents so far", file=sys.stderr)
        event.checkpointer.checkpoint()

    def lease_lost(self, event: messages.LeaseLostInput) -> None:
        pass

    def shard_ended(self, event: messages.ShardEndedInput) -> None:
        event.checkpointer.checkpoint()

    def shutdown_requested(self, event: messages.ShutdownRequestedInput) -> None:
        event.checkpointer.checkpoint()


kcl.KCLProcess(Billing()).run()
