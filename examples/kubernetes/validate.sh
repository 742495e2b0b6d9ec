#!/usr/bin/env bash
# Gives the manifests to a real kube-apiserver on loopback. No pod runs.
# It needs etcd, kube-apiserver and kubectl, which conda-forge has as etcd, kubernetes-server and kubernetes-client.
set -euo pipefail
cd "$(dirname "$0")"

port=${KUBE_PORT:-16443}
etcd_url=http://127.0.0.1:$((port + 1))
folder=$(mktemp -d)
servers=()
stop() {
  local status=$?
  [ $status -eq 0 ] || tail -n 20 "$folder"/*.log >&2
  kill -KILL "${servers[@]}" 2>/dev/null || true
  wait 2>/dev/null
  rm -rf "$folder"
}
trap stop EXIT

openssl genrsa -out "$folder/accounts.key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,validator,1,system:masters" >"$folder/tokens.csv"

etcd --data-dir "$folder/etcd" --listen-client-urls "$etcd_url" --advertise-client-urls "$etcd_url" \
  --listen-peer-urls "http://127.0.0.1:$((port + 2))" >"$folder/etcd.log" 2>&1 &
servers+=($!)
kube-apiserver --etcd-servers "$etcd_url" --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$port" \
  --endpoint-reconciler-type none --cert-dir "$folder" --token-auth-file "$folder/tokens.csv" --authorization-mode RBAC \
  --service-cluster-ip-range 10.96.0.0/24 --service-account-issuer https://127.0.0.1 \
  --service-account-key-file "$folder/accounts.key" --service-account-signing-key-file "$folder/accounts.key" \
  >"$folder/apiserver.log" 2>&1 &
servers+=($!)

control() {
  kubectl --kubeconfig /dev/null --cache-dir "$folder/cache" --server "https://127.0.0.1:$port" --token "$token" \
    --certificate-authority "$folder/apiserver.crt" --warnings-as-errors "$@"
}
deadline=$((SECONDS + 120))
until control get namespace default >/dev/null 2>&1; do
  [ $SECONDS -lt $deadline ] || { echo "kube-apiserver did not come up" >&2; exit 1; }
  sleep 0.5
done

control label namespace default pod-security.kubernetes.io/warn=restricted
control apply --validate=strict --filename settings.yaml --filename statefulset.yaml --filename backfill-job.yaml \
  --filename fleet.yaml
