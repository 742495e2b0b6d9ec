"""Holds the task definition against the ECS API's model in botocore. It sends nothing."""

import json
import sys
from pathlib import Path

import botocore.session
from botocore.validate import ParamValidator

definition = json.loads(Path(__file__).with_name("task-definition.json").read_text())
operation = botocore.session.get_session().get_service_model("ecs").operation_model("RegisterTaskDefinition")
report = ParamValidator().validate(definition, operation.input_shape)
sys.exit(report.generate_report() or 0)
