#!/usr/bin/env bash
# LocalStack 4.14.0 without Docker. It needs micromamba and npm.
#   native.sh install        installs it once, under target/localstack
#   native.sh serve FOLDER   runs it in the foreground, on LOCALSTACK_PORT and the three ports after it
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
home=${LOCALSTACK_HOME:-$here/../target/localstack}
port=${LOCALSTACK_PORT:-14566}
kinesis_version=0.5.2

install() {
  [ -e "$home/installed" ] && return
  for tool in micromamba npm; do
    command -v "$tool" >/dev/null || { echo "LocalStack needs Docker, or micromamba and npm; $tool is missing" >&2; exit 1; }
  done
  mkdir -p "$home"
  # LocalStack needs Python 3.13, and fails on import unless its dependencies are pinned.
  micromamba create --quiet --yes --root-prefix "$home/mamba" --prefix "$home/python" --channel conda-forge python=3.13 pip
  "$home/python/bin/python" -m pip install --quiet --constraint "$here/constraints.txt" 'localstack-core[runtime]==4.14.0'
  local npm=(npm install --ignore-scripts --no-audit --no-fund --prefix)
  "${npm[@]}" "$home/kinesis-local/$kinesis_version" "kinesis-local@$kinesis_version"
  "${npm[@]}" "$home/dynalite" dynalite@4.0.0
  touch "$home/installed"
}

serve() {
  home=$(cd "$home" && pwd)
  cd "$1"
  mkdir -p var/lib/localstack/lib tmp
  ln -s "$home/kinesis-local" var/lib/localstack/lib/
  local settings=(
    PATH="$PATH" HOME="$PWD" TMPDIR="$PWD/tmp" FILESYSTEM_ROOT="$PWD" PYTHONUNBUFFERED=1
    AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_DEFAULT_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
    "SERVICES=kinesis,s3,dynamodb,dynamodbstreams" GATEWAY_LISTEN="127.0.0.1:$port" LOCALSTACK_HOST="127.0.0.1:$port"
    OVERRIDE_IN_DOCKER=0 DOCKER_CMD=false DOCKER_BRIDGE_IP=127.0.0.1 DNS_ADDRESS=0 DISABLE_EVENTS=1 SKIP_SSL_CERT_DOWNLOAD=1
    KINESIS_MOCK_VERSION="$kinesis_version" KINESIS_MOCK_LOG_LEVEL=WARN KINESIS_LATENCY=50 KINESIS_PERSISTENCE=0
    KINESIS_SHARD_LIMIT=1000 DYNAMODB_LOCAL_PORT=$((port + 1)) NODE_OPTIONS="--require \"$here/loopback.js\""
  )
  exec env -i "${settings[@]}" "$home/python/bin/python" "$here/launch.py" $((port + 2)) "$home/dynalite/node_modules/dynalite/cli.js"
}

case ${1:-} in
  install) install ;;
  serve) serve "$2" ;;
  *) echo "usage: $0 install | serve FOLDER" >&2; exit 2 ;;
esac
