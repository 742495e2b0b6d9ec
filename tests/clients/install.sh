#!/usr/bin/env bash
# Installs AWS's own clients for KCL and Lambda, its CLI, boto3, psycopg, pyarrow and DuckDB under target/clients. It needs Python and npm.
# Then: cargo test --test all -- --ignored clients::
set -euo pipefail
home=$(cd "$(dirname "$0")/../.." && pwd)/target/clients
[ -e "$home/installed" ] && exit

python3 -m venv "$home/python"
# The variable keeps the package from fetching the Java daemon.
KCL_MVN_REPO_SEARCH_URL='data:,' "$home/python/bin/pip" install --quiet --no-cache-dir --no-deps amazon_kclpy==3.2.0
"$home/python/bin/pip" install --quiet --only-binary=:all: awslambdaric==4.2.3 'aws-lambda-powertools[parser]==3.42.1' \
  pyarrow duckdb awscli boto3 'psycopg[binary]'
npm install --silent --ignore-scripts --no-audit --no-fund --prefix "$home" aws-kcl@2.3.2
touch "$home/installed"
