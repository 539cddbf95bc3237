#!/usr/bin/env bash
# Start a one-node Slurm, pre-empt a two-rank job in it, and compare with an uninterrupted one.
# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. Takes a few minutes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# The cluster sees only loopback, and all its processes end with this script.
if [[ "${1:-}" != --inside ]]; then
  "$root/scripts/setup.sh"
  exec unshare --net --pid --mount-proc --fork --kill-child "$0" --inside
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with only the first, glibc takes IPv4 for switched off
work=$(mktemp --directory)
cd "$work"
echo "Working in $work"
export PATH="$root/.venv/bin:$PATH" SLURM_CONF="$work/slurm.conf" OMP_NUM_THREADS=1

node=$(hostname --short)
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$node NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=$node PriorityTier=1 Default=YES
PartitionName=high Nodes=$node PriorityTier=2
END
mungekey --create --keyfile munge.key
munged --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
  --pid-file "$work/munged.pid" --log-file "$work/munged.log" --seed-file "$work/munged.seed"
slurmctld
slurmd

wait_for() {
  for _ in {1..1200}; do
    if eval "$1"; then return; fi
    sleep 0.5
  done
  echo "Gave up waiting for: $1" >&2
  exit 1
}

submit() {
  lifelong-train --multirun hydra/launcher=slurm hydra.launcher.cpus_per_task=1 \
    trainer=ddp trainer.accelerator=cpu learner=ewa_ll data.n_tasks=600 checkpoint.every=20 "$@"
}

n_saved() {
  python -c "import torch; print(len(torch.load('preempted/0/checkpoint.ckpt')['order']))"
}

wait_for '[[ $(sinfo --noheader --partition low --format %t) == idle ]]'
submit out=whole

submit out=preempted &
submitter=$!
wait_for '[[ -f preempted/0/checkpoint.ckpt ]]'
srun --partition high --ntasks 2 true
echo "Pre-empted after $(n_saved) tasks. Slurm holds a requeued job for two minutes."

# What Slurm sends shortly before the time limit, after which the job requeues itself.
job=$(squeue --noheader --partition low --format %i)
touch preempted/mark
wait_for '[[ preempted/0/checkpoint.ckpt -nt preempted/mark ]]'
scancel --signal USR2 "$job"
wait_for '[[ $(squeue --noheader --job "$job" --format %t) == PD ]]'
echo "Warned after $(n_saved) tasks."
wait "$submitter"

[[ $(cat preempted/.submitit/*/*_0_log.out | grep --count Resuming) == 2 ]]
for file in model.pt tasks.csv summary.json; do
  cmp "whole/0/$file" "preempted/0/$file"
done
echo "The job resumed twice, and its results are bit-identical."
