#!/usr/bin/env bash
# Installs AWS's own clients for KCL and Lambda, its CLI, boto3, psycopg, pyarrow and DuckDB under target/clients. It needs Python and npm.
# With --peers it also installs what the benchmark's sections `peers` and `memory` need.
# Then: cargo test --test all -- --ignored clients::
set -euo pipefail
home=$(cd "$(dirname "$0")/../.." && pwd)/target/clients
[ -e "$home/installed" ] && [ $# -eq 0 ] && exit

python3 -m venv "$home/python"
# The variable keeps the package from fetching the Java daemon.
KCL_MVN_REPO_SEARCH_URL='data:,' "$home/python/bin/pip" install --quiet --no-cache-dir --no-deps amazon_kclpy==3.2.0
"$home/python/bin/pip" install --quiet --only-binary=:all: awslambdaric==4.2.3 'aws-lambda-powertools[parser]==3.42.1' \
  pyarrow duckdb awscli boto3 'psycopg[binary]'
npm install --silent --ignore-scripts --no-audit --no-fund --prefix "$home" aws-kcl@2.3.2
# The peers of the benchmark want other versions of boto3's core, and CI does not need them.
if [ "${1:-}" = --peers ]; then
  python3 -m venv "$home/peers"
  KCL_MVN_REPO_SEARCH_URL='data:,' "$home/peers/bin/pip" install --quiet --no-cache-dir --no-deps amazon_kclpy==3.2.0
  "$home/peers/bin/pip" install --quiet async-kinesis==3.0.1 boto3 ministack==1.5.33
fi
touch "$home/installed"
