#!/usr/bin/env bash
# Starts a Ray head and several nodes on this machine, and keeps them until Ctrl-C.
# Usage: cluster/local-nodes.sh [NODES [CPUS_PER_NODE]]
set -euo pipefail

nodes=${1:-2}
cpus=${2:-1}
port=${RAY_PORT:-6379}
dashboard_port=${RAY_DASHBOARD_PORT:-8265}

export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
[ -n "${RAY_AUTH_TOKEN:-}" ] || ray get-auth-token --generate >/dev/null

# Only these nodes are ended: `ray stop` would end every Ray on the machine.
stop() {
  local started
  read -ra started <<<"$(jobs -p | xargs)"
  kill "${started[@]}" 2>/dev/null || true
  wait
}
trap stop EXIT

node=(--block --node-ip-address 127.0.0.1 --num-gpus 0 --object-store-memory 200000000 --dashboard-agent-listen-port 0)
# As on a real cluster, the head runs drivers and no workers.
ray start --head --port "$port" --dashboard-host 127.0.0.1 --dashboard-port "$dashboard_port" --num-cpus 0 \
  "${node[@]}" >/dev/null &
head=$!
until (exec 3<>"/dev/tcp/127.0.0.1/$dashboard_port") 2>/dev/null; do
  kill -0 "$head"
  sleep 0.5
done
for _ in $(seq "$nodes"); do
  ray start --address "127.0.0.1:$port" --num-cpus "$cpus" "${node[@]}" >/dev/null &
done
echo "Submit jobs with: ray job submit --address http://127.0.0.1:$dashboard_port --working-dir . -- COMMAND"
wait "$head"
