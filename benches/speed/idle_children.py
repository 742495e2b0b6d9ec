"""A KCL processor and a Lambda handler that do nothing with their records."""

from amazon_kclpy import kcl, messages
from amazon_kclpy.v3.processor import RecordProcessorBase


def handle(event: object, context: object) -> None:
    pass


class Idle(RecordProcessorBase):
    def initialize(self, event: messages.InitializeInput) -> None:
        pass

    def process_records(self, event: messages.ProcessRecordsInput) -> None:
        event.checkpointer.checkpoint()

    def lease_lost(self, event: messages.LeaseLostInput) -> None:
        pass

    def shard_ended(self, event: messages.ShardEndedInput) -> None:
        event.checkpointer.checkpoint()

    def shutdown_requested(self, event: messages.ShutdownRequestedInput) -> None:
        pass


if __name__ == "__main__":
    kcl.KCLProcess(Idle()).run()
