groups:
  - name: shardmux
    rules:
      - alert: ShardmuxPossibleLoss
        # The loss may be found at the start, before any scrape has seen a zero.
        expr: shardmux_possible_loss_total > 0 unless shardmux_possible_loss_total == shardmux_possible_loss_total offset 1h
        labels:
          severity: critical
        annotations:
          summary: Records may have expired unread. The log names the shard.

      - alert: ShardmuxFarBehind
        expr: shardmux_shard_lag_seconds > 6 * 3600
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.shard }} is over 6 hours behind. Run shardmux status."

      - alert: ShardmuxShardStuck
        expr: shardmux_shard_state{reason=~"sink_failing|read_failing|store_failing|paused|waiting_for_handover"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.shard }} is held up: {{ $labels.reason }}."

      - alert: ShardmuxSnapshotOld
        expr: shardmux_snapshot_age_seconds > 60
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: No snapshot is being stored. Delivery pauses at snapshots.max_age.

      - alert: ShardmuxThrottled
        expr: rate(shardmux_shard_throttles_total[10m]) > 0.2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.shard }} shares its read quota with too many. Consider source.consumer."

      - alert: ShardmuxKeysParked
        expr: shardmux_parked_keys > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Keys are parked. Run shardmux sideline list.

      - alert: ShardmuxSubtaskDown
        expr: up{job="shardmux"} == 0 or absent(up{job="shardmux"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A subtask is down, and no other reads its shards.
