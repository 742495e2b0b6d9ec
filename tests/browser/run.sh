#!/usr/bin/env bash
# Tests the job's page in a browser, and leaves pictures in target/pictures. It needs npm, and chromium on the PATH.
#   tests/browser/run.sh BINARY
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
SHARDMUX=$(realpath "$1")
CHROMIUM=$(command -v chromium)
PLAYWRIGHT=$root/target/browser/node_modules/playwright-core
PICTURES=$root/target/pictures
export SHARDMUX CHROMIUM PLAYWRIGHT PICTURES

[ -d "$PLAYWRIGHT" ] || npm install --silent --ignore-scripts --no-audit --no-fund --prefix "$root/target/browser" playwright-core@1
mkdir -p "$PICTURES"
node --test "$root/tests/browser/page.test.mjs"
