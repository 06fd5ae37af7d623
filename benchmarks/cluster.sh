#!/usr/bin/env bash
# Runs a torchrun job on several pretend nodes of one Linux machine. Needs root and iproute2.
#
#   benchmarks/cluster.sh NODES RANKS_PER_NODE RATE SCRIPT [ARGUMENTS...]
#
# Each node is a network namespace, and sends at most RATE (as tc spells it: 400mbit) on its eth0.
set -euo pipefail
if (($# < 4)); then
  echo "usage: $0 NODES RANKS_PER_NODE RATE SCRIPT [ARGUMENTS...]" >&2
  exit 2
fi
nodes=$1 ranks=$2 rate=$3
job=("${@:4}")
hub=moe-comm-$$
spaces=()

remove_spaces() {
  for space in "${spaces[@]}"; do
    ip netns pids "$space" | xargs -r kill -KILL
    ip netns delete "$space"
  done
}
trap remove_spaces EXIT

add_space() {
  ip netns add "$1"
  spaces+=("$1")
}

add_space "$hub"
ip -n "$hub" link add name hub up type bridge
for node in $(seq "$nodes"); do
  add_space "$hub-$node"
  ip -n "$hub" link add name "to$node" up master hub type veth peer name eth0 netns "$hub-$node"
  printf '%s\n' "address add 10.91.0.$node/24 dev eth0" "link set eth0 up" "link set lo up" | ip -n "$hub-$node" -batch -
  tc -n "$hub-$node" qdisc add dev eth0 root tbf rate "$rate" burst 256kb limit 32mb
done

export GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
for node in $(seq "$nodes"); do
  ip netns exec "$hub-$node" torchrun --nnodes "$nodes" --node-rank $((node - 1)) --nproc-per-node "$ranks" \
    --master-addr 10.91.0.1 "${job[@]}" &
done
for node in $(seq "$nodes"); do wait -n; done
