#!/usr/bin/env bash
# Runs the `sh` blocks of each given page as they are written, against the demo's endpoint, in a copy of examples/ and java/.
# Blocks that need an AWS account, or start the demo, are fenced as `bash`, and left out.
#   tests/follow.sh BINARY PAGE...
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
PATH=$(cd "$(dirname "$1")" && pwd):$PATH
shift

follow() (
  folder=$(mktemp -d)
  touch "$folder/demo.log"
  shardmux demo --serve >"$folder/demo.log" &
  demo=$!
  trap 'kill "$demo"; rm -rf "$folder"' EXIT
  until grep --quiet "Its page" "$folder/demo.log"; do
    kill -0 "$demo"
    sleep 0.1
  done
  eval "$(grep '^  export ' "$folder/demo.log")"
  # What a page leaves running ends with it.
  echo "trap 'jobs -p | xargs --no-run-if-empty kill || true' EXIT" >"$folder/page.sh"
  awk '/^```/ { is_inside = ($0 == "```sh"); next } is_inside' "$1" >>"$folder/page.sh"
  cp -R "$root/examples" "$root/java" "$folder"
  if [ -d "$root/target/java/kcl" ]; then mkdir -p "$folder/target/java" && ln -s "$root/target/java/kcl" "$folder/target/java"; fi
  cd "$folder"
  timeout 300 bash -euo pipefail -x page.sh </dev/null >page.log 2>&1 || { tail -n 40 page.log; exit 1; }
)

for page in "$@"; do
  echo "following $page"
  follow "$page"
done
