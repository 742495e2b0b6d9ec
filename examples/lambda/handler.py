"""An ordinary Lambda handler for Kinesis. It refuses one order, until a file named `fixed` exists."""

import base64
import json
from pathlib import Path
from typing import Any


def bill(order: dict[str, Any]) -> None:
    if order["customer"] == "customer-7" and order["n"] == 1 and not Path("fixed").exists():
        raise ValueError("this order has no address")


def handle(event: dict[str, Any], context: object) -> dict[str, Any]:
    for record in event["Records"]:
        try:
            bill(json.loads(base64.b64decode(record["kinesis"]["data"])))
        except ValueError as error:
            print(error)
            return {"batchItemFailures": [{"itemIdentifier": record["kinesis"]["sequenceNumber"]}]}
    print(f"billed {len(event['Records'])} orders")
    return {"batchItemFailures": []}
