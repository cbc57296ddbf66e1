# A Ray cluster on machines that you already have. This file passes Ray's validation, and has never been launched.
#
# Every machine needs ssh access, the same Python, and one shared disk that holds this project (with
# `make install` done) and the results. Change the three lines marked EDIT, and /shared/raybench, then:
#
#   ray up cluster/own-machines.yaml
#   ray exec cluster/own-machines.yaml '/shared/raybench/.venv/bin/raybench run /shared/spec.yaml --out /shared/results'
cluster_name: raybench

provider:
  type: local
  head_ip: head.example.org # EDIT
  worker_ips: [worker-1.example.org] # EDIT

auth:
  ssh_user: me # EDIT

min_workers: 1 # both are the number of worker_ips
max_workers: 1

# Ray fills in what is left out with an old wheel and an open dashboard, so every command is stated.
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - /shared/raybench/.venv/bin/ray stop
  - >-
    /shared/raybench/.venv/bin/ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - /shared/raybench/.venv/bin/ray stop
  - /shared/raybench/.venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
