# aws cloudformation deploy --template-file alarms.yaml --stack-name billing-alarms \
#   --parameter-overrides Namespace=shardmux/billing Topic=arn:aws:sns:eu-west-1:123456789012:on-call
AWSTemplateFormatVersion: "2010-09-09"
Description: Alarms for one shardmux job

Parameters:
  Namespace:
    Type: String
    Description: The job's metrics.cloudwatch
  Topic:
    Type: String
    Description: The ARN of the SNS topic that pages you

Resources:
  Problem:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The job has a problem, or none of its processes runs. Run shardmux status.
      Namespace: { Ref: Namespace }
      MetricName: Problems
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: breaching
      AlarmActions: [{ Ref: Topic }]

  Behind:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The job is more than 15 minutes behind. Run shardmux status.
      Namespace: { Ref: Namespace }
      MetricName: LagSeconds
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanThreshold
      Threshold: 900
      TreatMissingData: ignore
      AlarmActions: [{ Ref: Topic }]
