// The reply of `GET /job`, as far as the page uses it. Only the type checker reads this file.

export interface Job {
  time: number;
  generation: number;
  watermark: number | null;
  lag_seconds: number | null;
  parked_keys: number;
  parked: { stream: string; key: string | null; error: string; parked_at: number }[];
  problems: { cause: string; remedy: string; command: string }[];
  warnings: string[];
  notices: string[];
  members: { id: string; host: string; subtasks: number[] }[];
  subtasks: Subtask[];
  shards: Shard[];
}

export interface Subtask {
  subtask: number;
  state: string;
  member: string | null;
  snapshot_age_ms: number | null;
  shards: number;
  watermark: number | null;
  idle: boolean;
}

export interface Shard {
  stream: string;
  shard: string;
  parents: string[];
  owner: number | null;
  next_offset: number;
  ended: boolean;
  lag_ms: number | null;
  unsettled_seconds: number;
  stall: string | null;
  watermark: number | null;
  expires_in_ms: number | null;
  reason: string;
  detail: string;
}
