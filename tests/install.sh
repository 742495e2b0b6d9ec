#!/usr/bin/env bash
# Installs shardmux in each given way into a fresh place, and runs it outside the checkout.
#   tests/install.sh wheel sdist pip-git crate cargo-git
# The git ways take the last commit. All use the dev profile and one target folder, so the dependencies are built once.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target} MATURIN_PEP517_ARGS="--profile dev"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
python3 -m venv tools
tools/bin/pip install --quiet --disable-pip-version-check maturin

# With no Rust and no other shardmux on PATH.
try_package() {
  env -i "$1/bin/python" -c '
import shardmux
with shardmux.testing.local_kinesis() as kinesis:
    kinesis.create_stream("orders")
    kinesis.put("orders", {"cents": 250})
    assert [record.json() for record in shardmux.tail("orders", start="trim-horizon", until_caught_up=True)] == [{"cents": 250}]'
}

for way in "$@"; do
  echo "installing by $way"
  case $way in
    wheel | sdist | pip-git) python3 -m venv "$way" ;;
  esac
  pip=("$way/bin/pip" install --quiet --disable-pip-version-check --no-cache-dir)
  case $way in
    wheel)
      (cd "$root" && "$folder/tools/bin/maturin" build --quiet --profile dev --out "$folder/dist")
      env PATH=/nonexistent "${pip[@]}" --no-index dist/*.whl
      ;;
    sdist)
      (cd "$root" && "$folder/tools/bin/maturin" sdist --out "$folder/dist")
      "${pip[@]}" dist/*.tar.gz
      ;;
    pip-git) "${pip[@]}" "git+file://$root" ;;
    crate)
      cargo package --quiet --locked --allow-dirty --no-verify --manifest-path "$root/Cargo.toml"
      # Cargo goes by times, and a package's are all the same.
      tar --extract --touch --file "$CARGO_TARGET_DIR/package/shardmux-$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml").crate"
      cargo install --quiet --debug --locked --root "$way" --path shardmux-*/
      ;;
    cargo-git) cargo install --quiet --debug --locked --root "$way" --git "file://$root" shardmux ;;
    *) echo "no such way: $way" >&2 && exit 2 ;;
  esac
  env -i "$way/bin/shardmux" demo | tail -n 4
  if [ -e "$way/bin/python" ]; then try_package "$way"; fi
done
