#!/usr/bin/env bash
# Starts LocalStack, in Docker where an engine answers and else natively, runs the tests that need it, and stops it.
# Arguments replace the filter of the tests to run.
set -euo pipefail
cd "$(dirname "$0")/.."

export LOCALSTACK_PORT=${LOCALSTACK_PORT:-14566}
export LOCALSTACK_URL=http://127.0.0.1:$LOCALSTACK_PORT
is_up() { curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$LOCALSTACK_URL/_localstack/health"; }

if is_up; then
  echo "something already answers on port $LOCALSTACK_PORT; set LOCALSTACK_PORT to a free one" >&2
  exit 1
fi
cargo test --locked --test all --no-run

folder=$(mktemp -d)
if docker info >/dev/null 2>&1; then
  compose=(docker compose --file localstack/compose.yaml --project-name "shardmux-$$")
  "${compose[@]}" pull --quiet
  "${compose[@]}" up >"$folder/log" 2>&1 &
else
  compose=()
  localstack/native.sh install
  localstack/native.sh serve "$folder" >"$folder/log" 2>&1 &
fi
server=$!

stop() {
  local status=$?
  [ $status -eq 0 ] || tail -n 40 "$folder/log" >&2
  kill "$server" 2>/dev/null || true
  wait "$server" || true
  [ ${#compose[@]} -eq 0 ] || "${compose[@]}" down
  rm -rf "$folder"
}
trap stop EXIT

deadline=$((SECONDS + 180))
until is_up; do
  if [ $SECONDS -ge $deadline ] || ! kill -0 "$server" 2>/dev/null; then
    echo "LocalStack did not come up" >&2
    exit 1
  fi
  sleep 0.5
done

# LocalStack takes only a few hundred records a second, so the tests run one by one.
cargo test --locked --test all -- --ignored --test-threads 1 "${@:-localstack::}"
